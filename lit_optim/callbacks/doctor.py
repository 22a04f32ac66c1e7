"""Where a step's time goes, and what to do about it."""

import dataclasses
import json
import tempfile
from typing import Any

import fsspec
import torch
from lightning.pytorch import LightningModule, Trainer

from lit_optim.callbacks.base import (
    Callback,
    last_log_step,
    log_metrics,
    log_text,
    run_folder,
    say,
)
from lit_optim.diagnosis.examination import Examination
from lit_optim.diagnosis.findings import Finding, eval_mode, ranked
from lit_optim.diagnosis.module_calls import ModuleCalls
from lit_optim.errors import require

TRACED_STEPS = 3


class Doctor(Callback):
    """Examines the first steps of a fit, reports what it found, and then stands aside.

    Logs the mean step under `time/`: `data_ms`, `transfer_ms`, `forward_ms`, `loss_ms`,
    `backward_ms`, `optimizer_ms` and `overhead_ms`. `times_ms` and `findings` hold the report,
    which also goes to TensorBoard and to `doctor.json` in the run's folder.

    Args:
        steps: Batches to time, after four that warm up and are inspected.
        trace: Then profile three more, into `doctor_trace_rank_N.json` for a trace viewer.
    """

    def __init__(self, steps: int = 20, trace: bool = False) -> None:
        require(steps >= 2, f"Doctor: steps must be at least 2, not {steps}.")
        self.steps = steps
        self.trace = trace
        self.times_ms: dict[str, float] = {}
        self.findings: list[Finding] = []
        self._exam: Examination | None = None
        self._calls: ModuleCalls | None = None
        self._profiler: Any = None
        self._learning: set[int] = set()
        self._modes_may_differ = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.times_ms, self.findings, self._learning = {}, [], set()
        self._folder = run_folder(trainer)
        self._exam = Examination(trainer, self.steps)
        self._calls = self._exam.calls

    def on_train_epoch_start(self, *_: Any) -> None:
        self._modes_may_differ = True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._exam:
            self._exam.begin_step(batch)

    def on_after_backward(self, *_: Any) -> None:
        if self._exam:
            self._exam.note_gradients()

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.on_after_backward()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._exam:
            self._exam.end_step()
            if self._exam.done:
                self._conclude(trainer, self._exam)
                self._start_trace()
        elif self._profiler:
            self._profiler.step()
            if self._profiler.step_num == TRACED_STEPS:
                self._save_trace(trainer)
        elif self._modes_may_differ:
            self._check_modes(trainer, pl_module)

    def on_validation_start(self, *_: Any) -> None:
        self._modes_may_differ = True
        if self._exam:
            self._exam.pause()  # until the next fetch

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._exam and self._exam.timeline.steps:
            self._conclude(trainer, self._exam, last_log_step(trainer))
        elif self._profiler:
            self._save_trace(trainer)
        self.on_exception()

    def on_exception(self, *_: Any) -> None:
        if self._exam:
            self._exam.close()
        if self._profiler:
            self._profiler.stop()
        if self._calls:
            self._calls.close()
        self._exam = self._profiler = self._calls = None

    def _conclude(self, trainer: Trainer, exam: Examination, step: int | None = None) -> None:
        self._exam, self._learning = None, exam.learning
        times, self.findings = exam.conclude()
        self.times_ms = {phase: 1000 * seconds for phase, seconds in times.items()}
        log_metrics(trainer, {f"time/{key}_ms": ms for key, ms in self.times_ms.items()}, step)
        say(trainer, self._report(trainer))

    def _check_modes(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """An `eval()` in a validation hook strikes long after the window."""
        self._modes_may_differ = False
        if all(finding.kind != "eval_mode" for finding in self.findings):
            for finding in eval_mode(pl_module, self._learning):
                self.findings = ranked([*self.findings, finding])
                self._report(trainer)
                say(trainer, f"Doctor: {finding}")

    def _report(self, trainer: Trainer) -> str:
        """Write the report, and return its text."""
        total = sum(self.times_ms.values())
        lines = [f"Doctor: a step takes {total:.1f} ms."]
        lines += [f"  {key:10}{ms:9.2f} ms {ms / total:5.0%}" for key, ms in self.times_ms.items()]
        lines += [f"{n}. {finding}" for n, finding in enumerate(self.findings, 1)]
        text = "\n".join(lines if self.findings else [*lines, "Nothing to fix."])
        log_text(trainer, "doctor", text)
        if trainer.is_global_zero:
            findings = [dataclasses.asdict(finding) for finding in self.findings]
            with fsspec.open(f"{self._folder}/doctor.json", "w", auto_mkdir=True) as file:
                json.dump({"times_ms": self.times_ms, "findings": findings}, file, indent=2)
        return text

    def _start_trace(self) -> None:
        if self.trace:
            self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()

    def _save_trace(self, trainer: Trainer) -> None:
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        path = f"{self._folder}/doctor_trace_rank_{trainer.global_rank}.json"
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            filesystem, name = fsspec.url_to_fs(path, auto_mkdir=True)
            filesystem.put_file(f"{folder}/trace.json", name)
        say(trainer, f"Doctor: the trace is in {path}")
