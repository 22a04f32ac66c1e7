"""Where a batch size search is recorded: the terminal, TensorBoard and the saved config."""

from typing import Any

from lightning.pytorch import Trainer

from lit_optim.callbacks.base import tensorboards
from lit_optim.hardware.memory import GIB
from lit_optim.tables import align
from lit_optim.trial.sizing import BATCH_SIZE_NAMES
from lit_optim.trial.steps import Trial


def trial_table(split: str, trials: list[Trial], chosen: int, seconds: float, note: str) -> str:
    details = ", ".join(filter(None, (f"{seconds:.1f} s", note)))
    rows = [["size", "samples/s", "GiB", ""]]
    for trial in trials:
        figures = (
            [f"{trial.rate:,.1f}", f"{trial.memory_bytes / GIB:.2f}"] if trial.rates else ["", ""]
        )
        rows.append([str(trial.size), *figures, trial.failure or "chosen" * (trial.size == chosen)])
    return f"BatchSizeFinder: {split} batch size {chosen} ({details})\n{align(rows, range(3))}"


def draw_trials(trainer: Trainer, trials: dict[str, list[Trial]]) -> None:
    """As scalars whose step is the batch size."""
    for writer in tensorboards(trainer):
        for split, tried in trials.items():
            for trial in (trial for trial in tried if trial.rates):
                name = f"batch_size_search/{split}"
                writer.add_scalar(f"{name}_samples_per_sec", trial.rate, trial.size)
                writer.add_scalar(f"{name}_memory_gib", trial.memory_bytes / GIB, trial.size)


def update_saved_config(trainer: Trainer, sizes: dict[str, int], held: int | None) -> None:
    """Make the config that LightningCLI has saved repeat this run, without another search."""
    for saver in trainer.callbacks:  # type: ignore[attr-defined]
        if not getattr(saver, "already_saved", False):
            continue
        config = saver.config
        updates: dict[str, Any] = {
            f"{section}{inner}.{name}": sizes["train"]
            for section in ("data", "model")
            for inner in ("", ".init_args")
            for name in BATCH_SIZE_NAMES
        }
        for name in ("accumulate_grad_batches", "val_check_interval", "limit_train_batches"):
            if held and isinstance(getattr(trainer, name), int):
                updates[f"trainer.{name}"] = getattr(trainer, name)
        for key, value in updates.items():
            if key in config:
                config[key] = value
        callbacks = config.get("trainer.callbacks") or []
        for entry in callbacks if isinstance(callbacks, list) else [callbacks]:
            if "init_args.sizes" in entry and entry["class_path"].endswith("BatchSizeFinder"):
                entry["init_args.sizes"] = {k: v for k, v in sizes.items() if k != "accumulation"}
                entry["init_args.effective_batch_size"] = held
        saver.already_saved, saver.overwrite = False, True
        saver.setup(trainer, trainer.lightning_module, "fit")
