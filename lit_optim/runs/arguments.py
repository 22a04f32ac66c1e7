"""Completing a command's arguments from shipped recipes and from its checkpoint."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from lit_optim.errors import require
from lit_optim.training import checkpoints

HYPERPARAMETER_KEYS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}


def recipes(pattern: str = "*.yaml") -> dict[str, Path]:
    """The shipped recipes: inside the package in a wheel, and beside it in a clone."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob(pattern))}


def find_config(value: str) -> str:
    """`value` itself if it is a file, a URL or inline YAML; otherwise the recipe of that name."""
    if ":" in value or Path(value).expanduser().exists():
        return value
    name, shipped = value.removesuffix(".yaml"), recipes("**/*.yaml")  # overlays too
    require(
        name in shipped,
        f"There is no file or recipe {value}. The recipes are: {', '.join(shipped)}.",
    )
    return str(shipped[name])


def complete(args: list[str]) -> list[str]:
    """Resolve recipe names, and put a checkpoint's settings first so that the user's own win."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, prog="lit-optim")
    finder.add_argument("-c", "--config", action="append", default=[])
    finder.add_argument("--ckpt_path")
    found, _ = finder.parse_known_args(args[1:])

    args = list(args)
    for place, argument in enumerate(args):
        if place and args[place - 1] in ("-c", "--config"):
            args[place] = find_config(argument)
        elif argument.startswith("--config="):
            args[place] = f"--config={find_config(argument.removeprefix('--config='))}"
    if found.ckpt_path in (None, "null") or (args[0] == "fit" and means_newest(found.ckpt_path)):
        return args

    settings = stored_settings(checkpoints.load(found.ckpt_path, "meta"))
    first = [f"--config={json.dumps(settings)}"] if settings else []
    if args[0] == "fit" and not found.config:
        config = run_folder(found.ckpt_path) / "config.yaml"
        require(config.is_file(), f"To resume, pass the run's --config too: {config} is missing.")
        first.append(f"--config={config}")
    return [args[0], *first, *args[1:]]


def means_newest(ckpt_path: Any) -> bool:
    return str(ckpt_path) == "last" and not Path("last").is_file()


def newest_checkpoint(root: str | None) -> str | None:
    found = Path(root or ".").expanduser().glob("lightning_logs/*/checkpoints/last.ckpt")
    return max(map(str, found), key=lambda path: Path(path).stat().st_mtime, default=None)


def run_folder(ckpt_path: str) -> Path:
    return Path(ckpt_path).expanduser().resolve().parent.parent


def stored_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The model and data settings of a checkpoint, if they name this package's classes alone.

    Any other class would have the checkpoint choose code to import.
    """
    if checkpoints.KEY not in checkpoint:
        return {}
    settings = {}
    for section, class_path in checkpoints.read_stamp(checkpoint)["classes"].items():
        init_args = checkpoints.settings(checkpoint.get(HYPERPARAMETER_KEYS[section], {}))
        if class_path.startswith("lit_optim.models.") and "class_path" not in repr(init_args):
            settings[section] = {"class_path": class_path, "init_args": init_args}
    return settings


def root_cause(message: str) -> str:
    """A parser's error without its account of every other type that it tried."""
    noise = re.compile(r"Does not validate against|Subtypes:|Errors:|Given value|.*NoneType'>")
    lines = (line.strip().removeprefix("- ") for line in message.splitlines())
    return "\n  ".join(line for line in lines if line and not noise.match(line)) or message
