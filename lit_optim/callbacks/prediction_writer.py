"""Predictions as a file."""

import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lit_optim.callbacks.base import Callback, say
from lit_optim.errors import require
from lit_optim.training.ranks import gather


def tsv_line(cells: Sequence[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerow(cells)
    return text.getvalue()


class PredictionWriter(Callback):
    """Writes every rank's predictions in input order. `path` is replaced only once it is whole."""

    def __init__(
        self, path: str | None, header: str, line: Callable[[Any], str], suffix: str = ".tsv"
    ) -> None:
        """`predict_step` returns a list, and `line` gives the text of each item."""
        self.path, self.header, self.line, self.suffix = path, header, line, suffix

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._path = Path(self.path or f"{trainer.log_dir}/predictions{self.suffix}").expanduser()
        require(not self._path.is_dir(), f"The output {self._path} is a folder; name a file.")
        require(
            self._path.suffix.lower() not in (".mgf", ".mzml", ".ckpt", ".yaml"),
            f"The output is a {self.suffix} file, so it must not be written to {self._path}.",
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
            self._write(self.header, "w")

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        parts = gather(trainer, outputs)
        if trainer.is_global_zero:
            self._write("".join(self.line(item) for part in parts for item in part), "a")

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._partial.replace(self._path)
        say(trainer, f"Predictions: {self._path}")

    def _write(self, text: str, mode: str) -> None:
        with self._partial.open(mode, newline="", encoding="utf-8") as file:
            file.write(text)
