"""Predictions as a TSV file."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lit_optim.callbacks.base import Callback, say
from lit_optim.errors import require
from lit_optim.training.ranks import gather


class PredictionWriter(Callback):
    """Writes every rank's predictions in input order. `path` is replaced only once it is whole."""

    def __init__(
        self, path: str | None, columns: Sequence[str], cells: Callable[[Any], Sequence[Any]]
    ) -> None:
        """`predict_step` returns a list, and `cells` makes a row of each item."""
        self.path, self.columns, self.cells = path, columns, cells

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._path = Path(self.path or f"{trainer.log_dir}/predictions.tsv").expanduser()
        require(not self._path.is_dir(), f"The output {self._path} is a folder; name a file.")
        require(
            self._path.suffix.lower() not in (".mgf", ".ckpt", ".yaml"),
            f"The output is a TSV file, so it must not be written to {self._path}.",
        )
        inputs = getattr(trainer.datamodule, "paths", {}).values()  # type: ignore[attr-defined]
        require(
            self._path.resolve() not in [Path(x).expanduser().resolve() for x in inputs if x],
            f"The output {self._path} would replace one of the data files.",
        )
        self._partial = self._path.with_name(f"{self._path.name}.partial")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._write([self.columns], "w")

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        rows = [self.cells(item) for part in gather(trainer, outputs) for item in part]
        if trainer.is_global_zero:
            self._write(rows, "a")

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._partial.replace(self._path)
        say(trainer, f"Predictions: {self._path}")

    def _write(self, rows: list[Any], mode: str) -> None:
        with self._partial.open(mode, newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)
