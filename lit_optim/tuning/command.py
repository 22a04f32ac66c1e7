"""`lit-optim tune`."""

import argparse
import functools
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lit_optim.errors import require
from lit_optim.runs.lightning_cli import CLI, prepare_process
from lit_optim.tuning.levers import LEVERS
from lit_optim.tuning.project import Project
from lit_optim.tuning.report import check_output, companions
from lit_optim.tuning.search import Options, search


class _Unstarted(CLI):
    """Builds all that `fit` would, and stops short of the Trainer."""

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: Any) -> Any:
        self.trainer_arguments = config

    def _run_subcommand(self, subcommand: str) -> None:
        pass


def build(fit_args: list[str]) -> Project:
    prepare_process()
    cli = _Unstarted(["fit", *fit_args])
    return Project(cli.model, {"datamodule": cli.datamodule}, cli.trainer_arguments, Trainer)


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-optim tune",
        usage="%(prog)s --config CONFIG [other flags of fit] [options]",
        description="Measure speed levers on this machine, and write the helpful ones as YAML.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        default="tuned.yaml",
        help="The overlay; JSON and a chart go beside it",
    )
    add("--budget_sec", type=float, default=Options.budget_sec, help="The time for all trials")
    add("--tolerance", type=float, default=Options.tolerance, help="The gradient's relative error")
    add("--change_batch", action="store_true", help="Also try larger effective batches")
    add("--levers", nargs="+", help=f"Only these of: {', '.join(lever.name for lever in LEVERS)}")
    own, fit_args = parser.parse_known_args(args[1:])
    require(bool(fit_args), "Name the run to tune: lit-optim tune --config run.yaml")
    options = Options(own.budget_sec, own.tolerance, own.change_batch, own.levers)
    check_output(own.output)

    # As for Ctrl-C, the trials' processes and files go too.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        report = search(functools.partial(build, fit_args), options)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    report.write(own.output)
    _, record, chart = companions(own.output)
    print(report)
    print(f"Record: {record}. Chart: tensorboard --logdir {shlex.quote(str(chart))}")
    if report.settings:
        print(
            "Train with:", shlex.join(["lit-optim", "fit", *fit_args, "--config", str(own.output)])
        )
