"""What `torch.compile` has done in this process."""


def compiled_so_far() -> tuple[int, float]:
    """Graphs and seconds, over the whole process."""
    from torch._dynamo.utils import counters, cumulative_time_spent_ns

    phases = ("entire_frame_compile", "entire_backward_compile")
    seconds = sum(cumulative_time_spent_ns.get(phase, 0) for phase in phases) / 1e9
    return counters["stats"]["unique_graphs"], seconds


def last_recompile_reason() -> str | None:
    from torch._dynamo.utils import guard_failures

    reasons = [reason for failures in guard_failures.values() for reason in failures]
    return str(reasons[-1]).partition("\n")[0] if reasons else None
