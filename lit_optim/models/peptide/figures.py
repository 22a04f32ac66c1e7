"""Pictures for TensorBoard."""

from typing import Any

from torch import Tensor

from lit_optim.errors import import_extra
from lit_optim.models.peptide.residues import UNK, ResidueTable
from lit_optim.models.peptide.simulator import fragment_masses

MATCH_DA = 0.05
COLOURS = {"b": "#1f66b4", "y": "#d1342b"}


def _figure(width: float, height: float) -> Any:
    figure = import_extra("matplotlib.figure", "peptide").Figure
    return figure(figsize=(width, height), dpi=100, layout="constrained")


def annotated_spectrum(
    mz: Tensor, intensity: Tensor, predicted: Tensor, true: Tensor, table: ResidueTable
) -> Any:
    """A mirror plot: the peaks that the prediction explains above, and the true peptide below."""
    figure = _figure(8, 4)
    axes = figure.subplots()
    height = intensity / intensity.max()
    for sign, tokens in ((1, predicted), (-1, true)):
        axes.vlines(mz, 0, sign * height, color="0.75", linewidth=1)
        masses = table.masses[tokens[tokens >= UNK]]
        b, y = (ions[0, :-1] for ions in fragment_masses(masses[None]))
        for series, ions in (("b", b), ("y", y.flip(0))):
            for number, ion in enumerate(ions, 1):
                distance, peak = (mz - ion).abs().min(0)
                if distance <= MATCH_DA:
                    x, top, colour = float(mz[peak]), sign * float(height[peak]), COLOURS[series]
                    axes.vlines(x, 0, top, color=colour, linewidth=1.5)
                    label = f"{series}{number}"
                    axes.text(x, top + 0.07 * sign, label, color=colour, ha="center", va="center")
    guess, answer = table.spell(predicted.tolist()), table.spell(true.tolist())
    axes.set_title(f"predicted  {guess}  ({'right' if guess == answer else 'wrong'})")
    axes.set(xlabel=f"m/z\ntrue  {answer}", ylabel="intensity", ylim=(-1.2, 1.2), yticks=[])
    axes.axhline(0, color="black", linewidth=0.6)
    return figure


def refinement_curve(token_acc: Tensor, seq_acc: Tensor) -> Any:
    figure = _figure(5, 3.2)
    axes = figure.subplots()
    steps = range(1, len(token_acc) + 1)
    axes.plot(steps, token_acc, "o-", label="residues")
    axes.plot(steps, seq_acc, "o-", label="whole peptides")
    axes.set(xlabel="refinement step", ylabel="accuracy", xticks=steps, ylim=(-0.02, 1.02))
    axes.legend()
    return figure


def coverage_curve(precisions: Any) -> Any:
    figure = _figure(5, 3.2)
    axes = figure.subplots()
    axes.plot([n / len(precisions) for n in range(1, len(precisions) + 1)], precisions)
    axes.set(xlabel="coverage", ylabel="peptide precision", xlim=(0, 1), ylim=(-0.02, 1.02))
    return figure
