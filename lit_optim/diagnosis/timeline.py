"""Where each step's time goes, from stamps in the device's queue."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lit_optim import internals
from lit_optim.hardware.device import seconds_between, stamp
from lit_optim.patching import Patches

PHASES = ("data", "transfer", "forward", "loss", "backward", "optimizer", "overhead")


class Timeline:
    """Every moment of a step belongs to one phase, so the phases add up to the wall time.

    `loss` is what `training_step` does after its last module with parameters has returned.
    """

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self.steps: list[list[tuple[Any, Any]]] = []  # each a list of (phase, its start)
        self._device = trainer.strategy.root_device
        self._automatic = trainer.lightning_module.automatic_optimization
        self._model_done: Any = None
        self._depth = 0
        self._marks: list[tuple[Any, Any]] = []
        self.enter("overhead")

        strategy = trainer.strategy
        # DDP first waits for the other ranks. `forward` begins when it calls the module.
        module = trainer.lightning_module
        self._under_ddp = None if strategy.model is module else module
        first = "forward" if self._under_ddp is None else "overhead"
        for method, phase in (
            ("training_step", first),
            ("backward", "backward"),
            ("optimizer_step", "optimizer"),
        ):
            patches.wrap(strategy, method, functools.partial(self._during, phase))
        internals.around_waiting_for_data(
            patches, trainer, lambda: self.enter("data"), lambda: self.enter("overhead")
        )
        # From the batch's cast, through the user's transfer hooks, to the device.
        patches.notify(
            trainer.precision_plugin, "convert_input", lambda: self._in_training("transfer")
        )
        patches.notify(strategy, "batch_to_device", after=lambda: self._in_training("overhead"))

    @property
    def phase(self) -> str | None:
        return self._marks[-1][0]

    def enter(self, phase: str | None) -> None:
        """`None` is time that belongs to no step, such as validation."""
        if self._model_done is not None:
            self._marks.append(("loss", self._model_done))
            self._model_done = None
        elif (
            self._marks and self.phase == "forward" and not self._automatic and phase != "backward"
        ):
            self._marks[-1] = ("overhead", self._marks[-1][1])  # as between backward and step
        self._marks.append((phase, stamp(self._device)))

    def module_starts(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        if module is self._under_ddp and self.phase == "overhead" and self._depth:
            self.enter("forward")

    def module_returns(self, name: str, module: Any) -> None:
        if self.phase == "forward" and module is not self._under_ddp:
            self._model_done = stamp(self._device)

    def end_step(self) -> None:
        self.enter("overhead")
        self.steps.append(self._marks)
        self._marks = self._marks[-1:]

    def seconds(self, step: int) -> dict[str, float]:
        totals = dict.fromkeys(PHASES, 0.0)
        for (phase, start), (_, end) in itertools.pairwise(self.steps[step]):
            if phase:
                totals[phase] += seconds_between(start, end)
        return totals

    def _in_training(self, phase: str) -> None:
        if self.phase:
            self.enter(phase)

    def _during(self, phase: str, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer = self.phase
        self.enter(phase)
        self._depth += 1
        try:
            return inner(*args, **kwargs)
        finally:
            self._depth -= 1
            self.enter(outer)
