"""`lit_optim.tune`, for a script with no command line."""

import functools
import os
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from lit_optim.namespaces import trainer_class_for
from lit_optim.tuning.project import Project, as_list, callback_specs
from lit_optim.tuning.report import Report, check_output
from lit_optim.tuning.search import Options, search


class TunedArguments(dict[str, Any]):
    """Keyword arguments for a Trainer. `report` has the measurements behind them."""

    report: Report


def tune(
    model: LightningModule,
    train_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    budget_sec: float = Options.budget_sec,
    tolerance: float = Options.tolerance,
    change_batch: bool = False,
    levers: list[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    **trainer_arguments: Any,
) -> TunedArguments:
    """Measure speed levers on copies of the model and the data, and print what was found.

    Returns `trainer_arguments` with the levers that help, for `Trainer(**arguments)`.

    Args:
        model: As for `Trainer.fit`.
        train_dataloaders: As for `Trainer.fit`.
        datamodule: As for `Trainer.fit`.
        budget_sec: The time for all trials.
        tolerance: The relative error allowed in the gradient. The loss may have a fifth of it.
        change_batch: Also try larger effective batches, which changes the optimisation.
        levers: Try only these, by name.
        output: Write a YAML overlay here, with JSON and a TensorBoard chart beside it.
        trainer_arguments: The run's own. Its length decides whether a slow start is repaid.
    """
    options = Options(budget_sec, tolerance, change_batch, levers)
    if output:
        check_output(Path(output))
    data = {"train_dataloaders": train_dataloaders, "datamodule": datamodule}
    build = functools.partial(Project, model, data, trainer_arguments, trainer_class_for(model))
    report = search(build, options)
    print(report)
    if output:
        report.write(Path(output))

    tuned = TunedArguments(trainer_arguments)
    tuned.report = report
    if "precision" in report.settings:
        tuned["precision"] = report.settings["precision"]
    if specs := callback_specs(report.settings, report.facts.ranks):
        given = as_list(tuned.get("callbacks"))
        tuned["callbacks"] = [*given, *(kind(**arguments) for kind, arguments in specs)]
    return tuned
