"""`fit`, `validate`, `test` and `predict`: LightningCLI, with recipes by name and short errors."""

import logging
import warnings
from typing import Any, NoReturn

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning_utilities.core import rank_zero
from torch import OutOfMemoryError

from lit_optim.errors import InputError, require
from lit_optim.hardware.memory import keep_freed_memory
from lit_optim.runs.arguments import complete, means_newest, newest_checkpoint, root_cause
from lit_optim.runs.record import RunRecord
from lit_optim.runs.trainer_defaults import trainer_overrides


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(root_cause(message)) from ex


class CLI(LightningCLI):
    def __init__(self, args: list[str]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            warnings.filterwarnings("ignore", ".*LeafSpec")
            warnings.filterwarnings("ignore", ".*not supported by the model summary")
            if args[0] != "fit":  # evaluation needs none of the run's callbacks
                warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")
            super().__init__(
                args=complete(args),
                parser_class=Parser,
                parser_kwargs={"prog": "lit-optim", "description": "Fast Lightning training."},
                save_config_callback=RunRecord,
                save_config_kwargs={"overwrite": True},
                seed_everything_default=0,
            )

    def _prepare_subcommand_parser(self, klass: Any, subcommand: str, **kwargs: Any) -> Any:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        parser.set_defaults(weights_only=True)
        if subcommand == "predict":
            parser.set_defaults(return_predictions=False)
            parser.add_argument(
                "--output", type=str | None, help="The file to write. Default: in the run's folder."
            )
        return parser

    def _parse_ckpt_path(self) -> None:
        """`complete` has done this already, in a way that lets explicit flags win."""

    def before_instantiate_classes(self) -> None:
        """`fit --ckpt_path last` is one command line for a job's first start and its restarts."""
        settings = self.config[str(self.subcommand)]
        if self.subcommand == "fit" and means_newest(settings.ckpt_path):
            settings.ckpt_path = newest_checkpoint(settings.trainer.default_root_dir)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            raise InputError(root_cause(str(error))) from error

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config, command = self._get(self.config_init, "trainer"), str(self.subcommand)
        overrides = trainer_overrides(dict(config), command, self._get(self.config, "ckpt_path"))
        if command == "predict":
            output = self._get(self.config, "output")
            if hasattr(self.model, "prediction_writer"):
                overrides["callbacks"].append(self.model.prediction_writer(output))
            else:
                require(output is None, "--output needs a model with a `prediction_writer` method.")
        return super().instantiate_trainer(**overrides, **kwargs)


def prepare_process() -> None:
    keep_freed_memory()
    rank_zero.log.addFilter(_not_an_advertisement)


def run(args: list[str]) -> None:
    prepare_process()
    try:
        CLI(args)
    except (MisconfigurationException, OutOfMemoryError) as error:
        raise InputError(str(error)) from error


def _not_an_advertisement(record: logging.LogRecord) -> bool:
    return "Tip: For seamless" not in record.getMessage()
