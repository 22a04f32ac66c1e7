"""What a user reads of the model's work: rows of predictions, and a map of the latent space."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_optim.errors import import_extra
from lit_optim.models.formula_vae.batches import Batch
from lit_optim.models.formula_vae.formulas import decode


class Prediction(NamedTuple):
    line: int
    formula: str
    written: str
    latent: list[float]


def predictions(batch: Batch, z: Tensor, written: Tensor) -> list[Prediction]:
    """For as many leading rows as were written."""
    texts = (map(decode, tokens.tolist()) for tokens in (batch.labels, written))
    rows = zip(batch.line.tolist(), *texts, z[: len(written)].tolist(), strict=False)
    return [Prediction(*row) for row in rows if row[0] >= 0]


def columns(latent_size: int) -> list[str]:
    return ["line", "formula", "reconstruction", "exact", *(f"z{n}" for n in range(latent_size))]


def cells(row: Prediction) -> list[Any]:
    """An untrained model may start with a sign, which a spreadsheet would calculate."""
    written = f"'{row.written}" if row.written.startswith(("=", "+", "-")) else row.written
    numbers = (f"{value:.5g}" for value in row.latent)
    return [row.line, row.formula, written, int(row.written == row.formula), *numbers]


def latent_map(z: Tensor, tc: Tensor) -> Any:
    """The first two principal components of `(formulas, latent)`, coloured by Tc in kelvin."""
    left, sizes, _ = torch.linalg.svd(z - z.mean(0), full_matrices=False)
    points = torch.nn.functional.pad(left * sizes, (0, 1))  # one formula has only one component
    figure = import_extra("matplotlib.figure", "formula").Figure(figsize=(5, 4), layout="tight")
    axes = figure.subplots()
    dots = axes.scatter(points[:, 0], points[:, 1], c=tc, s=8)
    axes.set(xlabel="First principal component", ylabel="Second principal component")
    figure.colorbar(dots, label="Tc, K")
    return figure
