"""A run's record: its settings at the start, and its summary at the end."""

import shlex
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback

from lit_optim.callbacks import LastCheckpoint, ThroughputLogger
from lit_optim.callbacks.base import log_text, say, tensorboards

TRAINER_SETTINGS = ("precision", "max_steps", "accumulate_grad_batches", "gradient_clip_val")


class RunRecord(SaveConfigCallback):
    """Saves `config.yaml`, fills TensorBoard's hyperparameter table, and says what came of it."""

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for writer in tensorboards(trainer):
            from torch.utils.tensorboard.summary import hparams

            text = self.parser.dump(self.config, skip_none=False)
            config = yaml.safe_load(text)
            settings = dict(_flatten({key: config.get(key) or {} for key in ("model", "data")}))
            settings |= {f"trainer.{key}": str(config["trainer"][key]) for key in TRAINER_SETTINGS}
            monitors = [getattr(saver, "monitor", None) for saver in trainer.checkpoint_callbacks]
            # Naming the metrics, without `add_hparams`, logs no made-up first value for them.
            metrics = dict.fromkeys([*filter(None, monitors), "throughput/samples_per_sec"])
            for summary in hparams(settings, metrics):
                writer.file_writer.add_summary(summary)
            log_text(trainer, "config", text)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lines = {
            key: f"{float(value):.4g}"
            for key, value in sorted(trainer.callback_metrics.items())
            if key.startswith("val/")
        }
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, ThroughputLogger) and callback.samples_per_sec:
                lines["throughput"] = f"{callback.samples_per_sec:,.1f} samples/s"
            elif isinstance(callback, LastCheckpoint) and Path(callback.path).is_file():
                lines["checkpoint"] = callback.path
        for writer in tensorboards(trainer):
            lines["review"] = (
                f"tensorboard --logdir {shlex.quote(str(Path(writer.log_dir).parent))}"
            )
        width = max(map(len, lines), default=0)
        say(trainer, "".join(f"\n{key:{width}}  {value}" for key, value in lines.items()))

    def on_test_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """Lightning catches SIGTERM in every command, and acts on it only in `fit`."""
        if trainer.received_sigterm and trainer.state.fn != "fit":
            raise SystemExit(128 + signal.SIGTERM)

    on_validation_batch_end = on_predict_batch_end = on_test_batch_end

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, LastCheckpoint) and Path(callback.path).is_file():
                say(trainer, f"To resume: lit-optim fit --ckpt_path {shlex.quote(callback.path)}")


def _flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        elif isinstance(value, int | float | str):
            yield f"{prefix}{key}", value
