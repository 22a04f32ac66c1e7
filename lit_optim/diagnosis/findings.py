"""The Doctor's rules: from what was measured to what is worth fixing."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from lit_optim.diagnosis.census import Census
from lit_optim.diagnosis.inspection import HostReads, Operators, RepeatedCalls
from lit_optim.hardware.compiler import last_recompile_reason
from lit_optim.hardware.device import has_fast_bfloat16, is_cpu

MIB = 2**20
COMPUTE = ("forward", "loss", "backward")
# Below these, a finding would be noise.
MIN_SHARE, MIN_SEC = 0.25, 1e-3
MIN_PRECISION_GAIN = 0.15
MIN_TENSOR_GROWTH, MIN_HOST_GROWTH = MIB / 64, MIB / 4  # bytes per step
Times = dict[str, float]


@dataclass(frozen=True)
class Finding:
    """`gain` is the estimated share of a step's time to be saved.

    It is None where the fault threatens the result or the run, not its speed.
    """

    kind: str
    evidence: str
    fix: str
    gain: float | None = None

    def __str__(self) -> str:
        worth = (
            "affects the result or the run" if self.gain is None else f"saves about {self.gain:.0%}"
        )
        return f"{self.kind} ({worth}): {self.evidence}\n   Fix: {self.fix}"


def ranked(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -2 if finding.gain is None else -finding.gain)


def mean(steps: Sequence[Times]) -> Times:
    return {phase: statistics.fmean(step[phase] for step in steps) for phase in steps[0]}


def share_of(times: Times, *phases: str) -> float:
    return sum(times[phase] for phase in phases) / sum(times.values())


def input_bound(steps: Sequence[Times]) -> Iterator[Finding]:
    """From the mean, as workers deliver in bursts, but without the one longest wait."""
    times = mean(sorted(steps, key=lambda step: step["data"])[:-1] or steps)
    share = share_of(times, "data")
    if share >= MIN_SHARE and times["data"] >= MIN_SEC:
        yield Finding(
            "input_bound",
            f"each step waits {1000 * times['data']:.1f} ms for its batch.",
            "Give the loader more `num_workers`, with `persistent_workers=True`, or do the "
            "preprocessing once beforehand.",
            share,
        )


def duplicate_forward(times: Times, steps: Sequence[RepeatedCalls]) -> Iterator[Finding]:
    """Only what every inspected step repeats."""
    for name, site in steps[-1].sites.items():
        if all(name in step.sites for step in steps):
            work = steps[-1].flops[name] / max(1, steps[-1].operators.flops)
            yield Finding(
                "duplicate_forward",
                f"{name} runs again on the same input, at {site}.",
                "Keep the first call's output, and use it for both purposes.",
                work * share_of(times, *COMPUTE),
            )


def host_sync(times: Times, steps: Sequence[HostReads]) -> Iterator[Finding]:
    last = steps[-1]
    sites = [site for site in last.sites if all(site in step.sites for step in steps)]
    if sites:
        places = "; ".join(f"{last.calls[s]} at {s} ({last.sites[s]} a step)" for s in sites[:5])
        waited = min(step.waited_sec for step in steps) / sum(times.values())
        on_cpu = is_cpu(last.device)
        yield Finding(
            "host_sync",
            f"the host reads from the device: {places}."
            + (" That is free on a CPU, and would stall a GPU." if on_cpu else ""),
            "Keep values as tensors: `self.log` takes them, and `torch.where` replaces `if` and "
            "boolean masks.",
            0.0 if on_cpu else min(waited, 0.5),  # overlapping host and device at best halves it
        )


def padding(times: Times, tokens: float, slots: float) -> Iterator[Finding]:
    if slots and (share := 1 - tokens / slots) >= MIN_SHARE:
        yield Finding(
            "padding",
            f"{share:.0%} of the token slots are padding.",
            "Pad to each batch's longest sample, and group samples by length or pack them.",
            share * share_of(times, *COMPUTE),
        )


def recompilation(compile_sec: Sequence[float], total_sec: float) -> Iterator[Finding]:
    """One recompilation is how torch discovers that a size varies."""
    again = [seconds for seconds in compile_sec if seconds][1:]
    if len(again) >= 2:
        reason = last_recompile_reason()
        yield Finding(
            "recompilation",
            f"{len(again)} of {len(compile_sec)} steps compiled again, in {sum(again):.1f} s"
            + (f". The latest cause: {reason}" if reason else "."),
            "Compile with `dynamic=True` or pad to a few shapes, and pass numbers that change as "
            "tensors.",
            min(1.0, sum(again) / total_sec),
        )


def full_precision(times: Times, operators: Operators) -> Iterator[Finding]:
    device = operators.reads.device
    bfloat16 = has_fast_bfloat16(device)
    if not operators.float32_flops or not (bfloat16 or device.type == "cuda"):
        return
    full = operators.seconds_in(torch.float32)
    half = operators.seconds_in(torch.bfloat16 if bfloat16 else torch.float16)
    saved = (1 - half / full) * min(full, sum(times[phase] for phase in COMPUTE))
    if saved >= max(MIN_SEC, MIN_PRECISION_GAIN * sum(times.values())):
        yield Finding(
            "full_precision",
            f"the step's heaviest operator runs in float32, and is {full / half:.1f} times as "
            "fast here in half precision.",
            f'Use `Trainer(precision="{"bf16" if bfloat16 else "16"}-mixed")`.',
            saved / sum(times.values()),
        )


def no_gradient(names: Sequence[str]) -> Iterator[Finding]:
    if names:
        yield Finding(
            "no_gradient",
            f"trainable parameters got no gradient: {_some(names)}.",
            "Look for a `detach`, a `no_grad` or a layer that is never called. Freeze or remove "
            "what is unused on purpose.",
        )


def eval_mode(root: nn.Module, learning: set[int]) -> Iterator[Finding]:
    """Dropout that is off inside a part that learns. A frozen part is in eval mode on purpose."""

    def switched_off(module: nn.Module, path: str, learns: bool) -> Iterator[str]:
        if parameters := list(module.parameters()):
            learns = any(id(parameter) in learning for parameter in parameters)
        rate = getattr(module, "p" if "Dropout" in type(module).__name__ else "dropout", 0)
        if learns and not module.training and isinstance(rate, float) and rate > 0:
            yield path or type(module).__name__
        for name, child in module.named_children():
            yield from switched_off(child, f"{path}.{name}".lstrip("."), learns)

    if names := list(switched_off(root, "", False)):
        yield Finding(
            "eval_mode",
            f"dropout is switched off while training, in {_some(names)}.",
            "Call `.train()` on it. Lightning keeps the mode that it finds, and `from_pretrained` "
            "returns models in eval mode.",
        )


def memory_growth(censuses: Sequence[Census], host_bytes: Sequence[int]) -> Iterator[Finding]:
    """Growth must last through both halves of the window."""
    halves = [after.per_step_since(before) for before, after in itertools.pairwise(censuses)]
    rises = sorted(after - before for before, after in itertools.pairwise(host_bytes))
    if len(halves) == 2 and all(half.tensors >= 0.5 for half in halves):
        size, graphs = (min(values) for values in zip(*(half[1:] for half in halves), strict=True))
        if size >= MIN_TENSOR_GROWTH or graphs >= 0.5:
            yield Finding(
                "memory_growth",
                f"each step leaves {halves[-1].tensors:.0f} more tensors alive, of "
                f"{size / MIB:.2f} MiB, {graphs:.0f} of them with their graph. The commonest shape "
                f"is {censuses[-1].most_added_shape(censuses[0])}.",
                "Stop collecting outputs in a list: keep running sums, and `detach` what you keep.",
            )
            return
    if len(rises) >= 8 and rises[len(rises) // 10] >= MIN_HOST_GROWTH:
        yield Finding(
            "memory_growth",
            f"the process grows by {statistics.median(rises) / MIB:.1f} MiB at each step.",
            "Look for a list or a cache that gains an entry for each batch.",
        )


def straggler(by_rank: Sequence[Times]) -> Iterator[Finding]:
    """From the phases in which a rank waits for no other."""
    own = [sum(times[p] for p in ("data", "transfer", "forward", "loss")) for times in by_rank]
    rank = own.index(max(own))
    usual = by_rank[own.index(statistics.median_low(own))]
    lag, step = own[rank] - statistics.median_low(own), sum(by_rank[rank].values())
    if lag >= max(2 * MIN_SEC, MIN_SHARE * step):
        phase = max(
            ("data", "transfer", "forward", "loss"), key=lambda p: by_rank[rank][p] - usual[p]
        )
        yield Finding(
            "straggler",
            f"rank {rank} takes {1000 * lag:.1f} ms longer than the others, mostly in {phase}.",
            "Give the ranks equal amounts of work, and check that rank's device, disk and load.",
            lag / step,
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
