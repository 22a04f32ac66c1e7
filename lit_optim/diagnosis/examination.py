"""The Doctor's window: a few steps to warm up, two to inspect, and the rest to time."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_optim import internals
from lit_optim.diagnosis import findings
from lit_optim.diagnosis.census import Census
from lit_optim.diagnosis.findings import Finding, Times
from lit_optim.diagnosis.inspection import HostReads, Operators, RepeatedCalls
from lit_optim.diagnosis.module_calls import ModuleCalls
from lit_optim.diagnosis.timeline import PHASES, Timeline
from lit_optim.hardware import memory
from lit_optim.hardware.compiler import compiled_so_far
from lit_optim.hardware.device import HOST
from lit_optim.patching import Patches
from lit_optim.training.batches import IGNORED_LABEL, count_batch, named_tensors
from lit_optim.training.ranks import gather

INSPECTED = range(2, 4)


class Examination:
    """Watches a running Trainer until `done`. It changes nothing that the steps compute."""

    def __init__(self, trainer: Trainer, timed_steps: int) -> None:
        self.trainer = trainer
        self.timed_steps = timed_steps
        self.learning: set[int] = set()  # the parameters that have had a gradient
        self._parameters = dict(trainer.lightning_module.named_parameters())
        self._patches = Patches()
        self._watching = contextlib.ExitStack()
        self._inspected: list[RepeatedCalls] = []
        self._inspecting: RepeatedCalls | None = None
        self._censuses: list[Census] = []
        self._host_bytes: list[int] = []
        self._compile_sec: list[float] = []
        self._compiled = compiled_so_far()
        self._tokens: Any = 0
        self._slots = 0

        self.timeline = Timeline(trainer, self._patches)
        for method in ("training_step", "backward"):
            self._patches.wrap(trainer.strategy, method, self._inspect)
        self.calls = ModuleCalls(trainer.lightning_module)
        self.calls.listeners.append(self.timeline)

    @property
    def done(self) -> bool:
        return len(self._censuses) == 3

    def begin_step(self, batch: Any) -> None:
        self._watching.close()
        count = count_batch([(name, _only_padding(t)) for name, t in named_tensors(batch)])
        self._tokens, self._slots = self._tokens + count.tokens, self._slots + count.slots
        if len(self.timeline.steps) in INSPECTED:
            reads = HostReads(self.trainer.strategy.root_device)
            self._inspecting = calls = RepeatedCalls(Operators(reads))
            self._inspected.append(calls)
            self._watching.callback(setattr, self, "_inspecting", None)
            self._watching.enter_context(reads.watching())
            self.calls.listeners.append(calls)
            self._watching.callback(self.calls.listeners.remove, calls)

    def note_gradients(self) -> None:
        if len(self.learning) < len(self._parameters):
            self.learning |= {id(p) for p in self._parameters.values() if p.grad is not None}

    def end_step(self) -> None:
        before, self._compiled = self._compiled, compiled_so_far()
        self._compile_sec.append(
            self._compiled[1] - before[1] if self._compiled[0] > before[0] else 0
        )
        self.timeline.end_step()
        step = len(self.timeline.steps)
        if step >= INSPECTED.stop:
            self._host_bytes.append(memory.used(HOST))
            last = self._censuses[-1].step if self._censuses else -self.timed_steps
            if step - last >= self.timed_steps / 2 and not internals.accumulating(self.trainer):
                self.timeline.enter(None)
                self._watching.close()
                self._censuses.append(Census(step))
                self.timeline.enter("overhead")

    def pause(self) -> None:
        self._watching.close()
        self.timeline.enter(None)

    def close(self) -> None:
        self._watching.close()
        self._patches.undo()
        self.calls.listeners.clear()
        if not self._compiled[0]:  # compiled code may depend on them, so then they stay for now
            self.calls.close()

    def conclude(self) -> tuple[Times, list[Finding]]:
        """Mean seconds by phase on this rank, and all ranks' findings. Every rank must call it."""
        self.close()
        steps = [self.timeline.seconds(step) for step in range(len(self.timeline.steps))]
        ordinary = [
            times
            for step, times in enumerate(steps)
            if step >= INSPECTED.stop and not self._compile_sec[step]
        ] or steps[-1:]
        times = findings.mean(ordinary)
        unused = [
            name
            for name, parameter in self._parameters.items()
            if parameter.requires_grad and id(parameter) not in self.learning
        ]
        found = [
            *findings.input_bound(ordinary),
            *findings.padding(times, float(self._tokens), self._slots),
            *findings.recompilation(self._compile_sec, sum(sum(step.values()) for step in steps)),
            *findings.no_gradient(unused),
            *findings.eval_mode(self.trainer.lightning_module, self.learning),
            *findings.memory_growth(self._censuses, self._host_bytes),
        ]
        if inspected := self._inspected:
            found += findings.duplicate_forward(times, inspected)
            found += findings.host_sync(times, [step.operators.reads for step in inspected])
            if self.trainer.precision == "32-true":
                found += findings.full_precision(times, inspected[-1].operators)

        typical = {phase: statistics.median(step[phase] for step in ordinary) for phase in PHASES}
        by_rank, found_by_rank = zip(*gather(self.trainer, (typical, found)), strict=True)
        found = list(findings.straggler(by_rank))
        for others in found_by_rank:
            kinds = {finding.kind for finding in found}
            found += [finding for finding in others if finding.kind not in kinds]
        return times, findings.ranked(found)

    def _inspect(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (calls := self._inspecting) is None:
            return inner(*args, **kwargs)
        nested, calls.active = calls.active, True  # a manual step holds its backward passes
        try:
            with contextlib.nullcontext() if nested else calls.operators:
                return inner(*args, **kwargs)
        finally:
            calls.active = nested
            calls.forget()


def _only_padding(tensor: Tensor) -> Tensor:
    """Labels are also ignored over prompts and unmasked words. Only a row's tail is padding."""
    if tensor.dtype != torch.long or tensor.ndim != 2:
        return tensor
    ignored = tensor == IGNORED_LABEL
    return tensor.masked_fill(ignored & ~ignored.flip(1).cummin(1).values.flip(1), 0)
