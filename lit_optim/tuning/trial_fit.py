"""Inside a trial's process: a real `fit` that takes steps when the tuner says so."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import move_data_to_device

from lit_optim import internals
from lit_optim.callbacks import BatchSizeFinder
from lit_optim.callbacks.base import Callback
from lit_optim.diagnosis.findings import Times, mean
from lit_optim.diagnosis.timeline import Timeline
from lit_optim.errors import require
from lit_optim.hardware import memory
from lit_optim.hardware.compiler import compiled_so_far
from lit_optim.hardware.device import HOST, clock
from lit_optim.hardware.randomness import get_random_state
from lit_optim.namespaces import kinds
from lit_optim.patching import Patches
from lit_optim.training.batches import count_batch, named_tensors
from lit_optim.tuning import probe
from lit_optim.tuning.facts import Facts, Survey, gather_facts, planned_batches
from lit_optim.tuning.probe import Case, Deviation
from lit_optim.tuning.project import Project, Settings, as_list, callback_specs

WARM_SEC, SLOW_STEP_SEC = 0.3, 2.0
# Of the callbacks that come with Lightning or this package, these save, stop or only report.
NOT_IN_TRIALS = {
    "Checkpoint",
    "EarlyStopping",
    "SaveConfigCallback",
    "Timer",
    "Doctor",
    "LambdaCallback",
    "LearningRateFinder",
    "ModelSummary",
}
MUTED = {"Checkpoint", "EarlyStopping"}
KNOWN_PACKAGES = ("lightning.", "pytorch_lightning.", "lit_optim.")


@dataclass
class Request:
    """`check` is `reference` to make the case, `same` to compute it, or `parts` to cut batches."""

    settings: Settings
    check: str | None = None
    facts: Facts | None = None


@dataclass
class Warmed:
    times: Times
    startup_sec: float
    memory_bytes: int
    deviation: Deviation | None
    facts: Facts | None


@dataclass
class Slice:
    samples: int
    seconds: float
    compile_sec: float


class Finished(Exception):
    """Ends a trial's fit without the hooks in which a project saves its results."""


def fit(project: Project, request: Request, connection: Connection, folder: Path) -> None:
    """On one device, with no validation, and with all output under `folder`."""
    options = dict(project.trainer)
    given = as_list(options.get("callbacks"))
    planned = project.trainer_class(**options | {"callbacks": list(given)})
    given += as_list(project.model.configure_callbacks())
    kept = [callback for callback in given if _runs_in_trials(callback)]
    for callback in kept:
        if isinstance(callback, BatchSizeFinder) and request.facts and request.facts.found_sizes:
            callback.fixed_sizes = request.facts.found_sizes
    plugins = [p for p in as_list(options.get("plugins")) if hasattr(p, "precision")]
    known: dict[str, Any] = {
        "ranks": planned.num_devices * planned.num_nodes,
        "local_ranks": planned.num_devices,
        "precision": None if plugins else planned.precision,
        "left_out": [type(c).__name__ for c in given if not _is_known(c)],
    }
    timers = [c.time_remaining() for c in planned.callbacks if "Timer" in kinds(c)]  # type: ignore[attr-defined]
    known["max_time_sec"] = min(filter(None, timers), default=math.inf)
    server = Server(request, connection, folder, known)
    added = [kind(**arguments) for kind, arguments in callback_specs(request.settings, 1)]
    devices = planned.device_ids[:1] if planned.strategy.root_device.type != "cpu" else 1
    options.update(callbacks=[*kept, *added, server], plugins=plugins, devices=devices, num_nodes=1)
    options.update(strategy="auto", sync_batchnorm=False, profiler=None, max_time=None)
    options.update(default_root_dir=str(folder), enable_checkpointing=False, limit_val_batches=0)
    options.update(logger=bool(planned.loggers) and TensorBoardLogger(folder))
    options["precision"] = request.settings.get("precision", options.get("precision"))

    for hook in ("configure_callbacks", "on_train_epoch_end"):  # where samples are often written
        setattr(project.model, hook, lambda: None)
    with contextlib.suppress(Finished):
        trainer = project.trainer_class(**options)
        trainer.callbacks += [_muted(c) for c in planned.callbacks if kinds(c) & MUTED]  # type: ignore[attr-defined]
        trainer.fit(project.model, **project.data)
        require(False, "The run takes no training step.")


def _muted(callback: Any) -> Any:
    """It does nothing, and a module can still ask the Trainer for it."""
    for hook in dir(Callback):
        if hook.startswith("on_") or hook in ("setup", "teardown"):
            setattr(callback, hook, None)
    return callback


def _is_known(callback: Any) -> bool:
    return "BaseFinetuning" in kinds(callback) or type(callback).__module__.startswith(
        KNOWN_PACKAGES
    )


def _runs_in_trials(callback: Any) -> bool:
    return _is_known(callback) and not kinds(callback) & NOT_IN_TRIALS


class Server(Callback):
    """Warms up and reports. Then, between optimizer steps, it waits for the tuner's commands."""

    def __init__(
        self, request: Request, connection: Connection, folder: Path, known: dict[str, Any]
    ) -> None:
        self.request = request
        self.connection = connection
        self.reference = folder / "reference.pickle"
        self.known = known
        self._patches, self._warming = Patches(), contextlib.ExitStack()
        self._endless = Patches()
        self._recorded: list[tuple[Any, ...]] = []
        self._step_sec: list[float] = []
        self._shapes: list[tuple[torch.Size, ...]] = []
        self._deviation: Deviation | None = None
        self._facts: Facts | None = None
        self._until: float | None = None
        self._samples = self._batch_samples = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device = trainer.strategy.root_device
        self._planned_batches = planned_batches(trainer, self.known["ranks"])
        internals.train_without_end(self._endless, trainer)
        schedules = trainer.lr_scheduler_configs  # a plateau's metric may come from validation
        schedules[:] = [config for config in schedules if not config.reduce_on_plateau]
        memory.release(self._device)
        self._peak = self._warming.enter_context(memory.Peak(self._device))
        self._timeline = Timeline(trainer, self._patches)
        self._patches.wrap(trainer.strategy, "training_step", self._record)
        self._warming.callback(self._patches.undo)
        self._start_clocks()
        self._first_compiled = self._compiled

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        tensors = named_tensors(batch)
        samples = count_batch(tensors).samples or 1
        if self._until is None:
            self._shapes.append(tuple(tensor.shape[1:] for _, tensor in tensors))
        self._samples += samples
        self._batch_samples = max(self._batch_samples, samples)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if internals.accumulating(trainer):
            return
        for config in trainer.lr_scheduler_configs:  # a trial may outlast the schedule
            config.scheduler.last_epoch = min(getattr(config.scheduler, "last_epoch", 0), 1)
        if self._until is None:
            self._warm_up(trainer)
        elif time.perf_counter() >= self._until:
            seconds, compiling = self._read_clocks()
            self._serve(trainer, Slice(self._samples, seconds - compiling, compiling))

    def on_exception(self, *_: Any) -> None:
        self._warming.close()
        self._endless.undo()

    def _record(self, inner: Callable[..., Any], *args: Any) -> Any:
        if not self._step_sec and self.request.check in ("reference", "parts"):
            self._recorded.append(
                cloudpickle.loads(cloudpickle.dumps(move_data_to_device(args, HOST)))
            )
        return inner(*args)

    def _start_clocks(self) -> None:
        self._samples, self._compiled = 0, compiled_so_far()[1]
        self._start = clock(self._device)

    def _read_clocks(self) -> tuple[float, float]:
        return clock(self._device) - self._start, compiled_so_far()[1] - self._compiled

    def _warm_up(self, trainer: Trainer) -> None:
        seconds, compiling = self._read_clocks()
        self._step_sec.append(seconds)
        self._timeline.end_step()
        first, *later = self._step_sec
        if not later:
            self._timeline.enter(None)
            self._after_first_step(trainer)
            self._timeline.enter("overhead")
        if compiling or not (sum(later) >= WARM_SEC or (not later and first > SLOW_STEP_SEC)):
            self._start_clocks()
            return
        self._warming.close()
        if self._facts:
            self._facts.same_shapes = len(self._shapes) > 2 and len(set(self._shapes)) == 1
        steps = [self._timeline.seconds(n) for n in range(len(self._step_sec))]
        usual = min(seconds, statistics.median(self._step_sec))
        startup = max(first - usual, compiled_so_far()[1] - self._first_compiled)
        times = mean(steps[len(steps) // 2 :])
        self._serve(trainer, Warmed(times, startup, self._peak.bytes, self._deviation, self._facts))

    def _after_first_step(self, trainer: Trainer) -> None:
        """Every trial checks here, so that any counters of the module agree."""
        module, settings, facts = (
            trainer.lightning_module,
            self.request.settings,
            self.request.facts,
        )
        size = settings.get("batch_size")
        require(size in (None, self._batch_samples), "the batch size did not change")
        if self.request.check is None:
            return
        with torch.compiler.set_stance("force_eager"):
            if self.request.check == "same":
                self._deviation = self._compare(trainer)
                return
            weights = move_data_to_device(module.state_dict(), HOST)
            weights = cloudpickle.loads(cloudpickle.dumps(weights))
            case = Case(
                weights, self._recorded, get_random_state(self._device), trainer.global_step
            )
            if self.request.check == "reference":
                with Survey(module) as survey:
                    expected = probe.compute(trainer, case)
                self.reference.write_bytes(cloudpickle.dumps((case, expected)))
                planned = self._planned_batches * self._batch_samples
                self._facts = gather_facts(
                    trainer, survey, len(case.steps), planned_samples=planned, **self.known
                )
            else:  # the larger of the two batch sizes, whole and in parts
                assert facts and facts.batch_size and size
                if size < facts.batch_size:
                    case, _ = cloudpickle.loads(self.reference.read_bytes())
                case.steps = case.steps[:1]
                parts = max(size, facts.batch_size) // min(size, facts.batch_size)
                outcomes = [probe.compute(trainer, case, n, exact=True) for n in (parts, 1)]
                self._deviation = probe.deviation(*outcomes)

    def _compare(self, trainer: Trainer) -> Deviation:
        case, expected = cloudpickle.loads(self.reference.read_bytes())
        return probe.deviation(probe.compute(trainer, case), expected)

    def _serve(self, trainer: Trainer, reply: Any) -> None:
        while True:
            self.connection.send(reply)
            command, argument = self.connection.recv()
            if command == "run":
                self._start_clocks()
                self._until = self._start + argument
                return
            if command == "stop":
                raise Finished
            if argument:  # compile afresh, with the random numbers of uncompiled code
                torch.compiler.reset()
            with torch._inductor.config.patch(fallback_random=argument):
                reply = self._compare(trainer)
