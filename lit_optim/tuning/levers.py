"""The levers: when each applies, what it tries, and how much of a step it could save."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lit_optim.diagnosis.findings import COMPUTE, Times, share_of
from lit_optim.tuning.facts import Facts
from lit_optim.tuning.project import Settings

Option = tuple[str, Settings]


@dataclass(frozen=True)
class Lever:
    """
    Args:
        options: Given the settings so far, a label and a change for each trial.
        phases: The parts of a step that it works on.
        saving: A guess at the share of those parts that it saves. It only sets the order.
        check: How a trial shows that the optimisation is the same. None if it computes the same.
        until: Stop at the first option that is `kept`, or `not kept`. By default all are tried.
        turn: Levers of a later turn wait for those of an earlier one.
    """

    name: str
    options: Callable[[Facts, Settings], Iterator[Option]]
    phases: tuple[str, ...]
    saving: float
    check: str | None = None
    until: str | None = None
    turn: int = 1

    def share(self, times: Times) -> float:
        return share_of(times, *self.phases)


def _allocator(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.device == "cpu" and not facts.keeps_freed_memory:
        yield "keep freed memory", {"keep_freed_memory": True}


def _precision(facts: Facts, settings: Settings) -> Iterator[Option]:
    choices = ["bf16-mixed"] * facts.fast_bfloat16 + ["16-mixed"] * (facts.device != "cpu")
    if facts.precision in ("bf16-mixed", "16-mixed"):
        choices.append("32-true")
    elif facts.precision != "32-true":
        return
    for choice in choices:
        if choice != facts.precision:
            yield f"precision {choice}", {"precision": choice}


def _tf32(facts: Facts, settings: Settings) -> Iterator[Option]:
    full = settings.get("precision", facts.precision) == "32-true"
    if facts.device == "cuda" and facts.fast_bfloat16 and full:  # both came with Ampere
        yield "TF32 matmuls", {"tf32": True}


def _attention(facts: Facts, settings: Settings) -> Iterator[Option]:
    kernels = ["cudnn", "efficient", "flash", "math"] if facts.device == "cuda" else ["math"]
    for kernel in kernels * facts.attends:
        yield f"{kernel} attention", {"attention": kernel}


def _fused(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.fusable:
        yield "fused optimizer", {"fused_optimizer": True}


def _channels_last(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.convolves:
        yield "channels-last", {"channels_last": True}


def _dropout(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.drops_out and facts.device == "cpu":
        yield "cheaper dropout masks", {"fast_dropout": True}


def _batched_fetch(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.holds_tensors:
        yield "batched fetching", {"batched_fetch": True}


def _workers(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.num_workers is None:
        return
    if facts.device == "cpu":  # workers and torch's threads compete for the same cores
        counts = sorted({1, max(1, facts.cores // 4), max(1, facts.cores // 2)})
    else:
        counts = sorted({min(count, max(1, facts.cores - 1)) for count in (2, 4, 8, 16)})
    for count in (count for count in counts if count != facts.num_workers):
        label, change = f"{count} loader worker{'s' * (count > 1)}", {"num_workers": count}
        if facts.device == "cpu" and facts.threads > (threads := facts.cores - count) > 0:
            yield f"{label}, {threads} thread{'s' * (threads > 1)}", change | {"threads": threads}
        yield label, change
    if facts.num_workers:
        yield "no loader workers", {"num_workers": 0}


def _prefetch(facts: Facts, settings: Settings) -> Iterator[Option]:
    if settings.get("num_workers", facts.num_workers):
        yield "prefetch 6 batches", {"prefetch_factor": 6}


def _pinning(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.device == "cuda" and not facts.pinned:
        yield "pinned batches", {"pin_memory": True}


def _threads(facts: Facts, settings: Settings) -> Iterator[Option]:
    now = settings.get("threads", facts.threads)
    counts = {facts.cores, facts.threads, now // 2, now // 4} if facts.device == "cpu" else {1}
    for count in sorted(counts - {0, now}, reverse=True):
        yield f"{count} thread{'s' * (count > 1)}", {"threads": count}


def _micro_batch(facts: Facts, size: int) -> Option:
    assert facts.batch_size is not None
    effective = facts.batch_size * facts.accumulation
    change = {"batch_size": size, "effective_batch_size": effective}
    return f"batch {size} x {effective // size}", change


def _larger_batch(facts: Facts, settings: Settings) -> Iterator[Option]:
    for factor in range(facts.accumulation, 1, -1):
        if facts.batch_size and facts.accumulation % factor == 0:
            yield _micro_batch(facts, facts.batch_size * factor)


def _smaller_batch(facts: Facts, settings: Settings) -> Iterator[Option]:
    """Activations that fit a CPU's cache can be worth more than fewer steps."""
    for factor in (2, 4, 8) if "batch_size" not in settings else ():
        if facts.batch_size and facts.batch_size % factor == 0:
            yield _micro_batch(facts, facts.batch_size // factor)


def _other_batch(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.batch_size is None:
        return
    for factor in (2, 4, 8):
        size = facts.batch_size * factor
        effective = size * max(1, facts.accumulation // factor)
        change = {"batch_size": size, "effective_batch_size": effective}
        yield f"batch {size}, effective batch {effective}", change


def _compile(facts: Facts, settings: Settings) -> Iterator[Option]:
    if facts.compiled:
        return
    target: Settings = {"modules": facts.repeated_modules} if facts.repeated_modules else {}
    if facts.same_shapes:  # an epoch's shorter last batch should not make them dynamic
        target["dynamic"] = False
    label = f"compile {', '.join(facts.repeated_modules[:2])}".strip()
    yield label, {"compile": target}
    for mode in ("reduce-overhead", "max-autotune") if facts.device == "cuda" else ():
        yield f"{label} ({mode})", {"compile": target | {"mode": mode}}


def _checkpointing(facts: Facts, settings: Settings) -> Iterator[Option]:
    """It costs time, and may repay it with a batch that did not fit before."""
    if facts.blocks:
        change = {"checkpointing": facts.blocks}
        label, larger = next(_larger_batch(facts, settings), ("", {}))
        if larger and larger["batch_size"] != settings.get("batch_size"):
            yield f"activation checkpointing, {label}", change | larger
        else:
            yield "activation checkpointing", change


EVERYTHING = (*COMPUTE, "optimizer", "overhead")
LEVERS = (
    Lever("allocator", _allocator, EVERYTHING, 0.2, turn=0),
    Lever("batched fetching", _batched_fetch, ("data",), 1.1),
    Lever("dropout", _dropout, ("forward",), 0.3, "same"),
    Lever("loader workers", _workers, ("data",), 1.0),
    Lever("precision", _precision, COMPUTE, 0.5, "same"),
    Lever("TF32", _tf32, COMPUTE, 0.4, "same"),
    Lever("fused optimizer", _fused, ("optimizer",), 0.7),
    Lever("channels-last", _channels_last, COMPUTE, 0.3, "same"),
    Lever("larger micro-batch", _larger_batch, EVERYTHING, 0.3, "parts", until="kept"),
    Lever("pinning", _pinning, ("transfer",), 0.7),
    Lever("attention", _attention, COMPUTE, 0.15, "same"),
    Lever("smaller micro-batch", _smaller_batch, COMPUTE, 0.1, "parts", until="not kept"),
    Lever("prefetch", _prefetch, ("data",), 0.1),
    Lever("compilation", _compile, COMPUTE, 0.3, "compiled", turn=2),
    Lever("threads", _threads, EVERYTHING, 0.05, turn=3),
    Lever("activation checkpointing", _checkpointing, COMPUTE, 0.01, "same", turn=3),
)
OTHER_BATCH = Lever("effective batch", _other_batch, EVERYTHING, 0.2, until="not kept")
