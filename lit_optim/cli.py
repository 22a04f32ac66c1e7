"""The command line. Each command imports its own needs, so `--help` and `compare` are quick."""

import sys

from lit_optim.errors import InputError, TrainingStopped
from lit_optim.startup import import_quickly

LIGHTNING = "lit_optim.runs.lightning_cli"
COMMANDS = {
    "fit": (LIGHTNING, "Train a model."),
    "validate": (LIGHTNING, "Evaluate a checkpoint on the validation set."),
    "test": (LIGHTNING, "Evaluate a checkpoint on the test set."),
    "predict": (LIGHTNING, "Write a checkpoint's predictions."),
    "generate": ("lit_optim.writing", "Write text or formulas from a checkpoint."),
    "export": ("lit_optim.exporting", "Write a checkpoint as ONNX, in float32 and INT8."),
    "tune": ("lit_optim.tuning.command", "Measure speed levers, and write a config overlay."),
    "compare": ("lit_optim.comparison.command", "Show runs side by side; fail on a regression."),
}


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    command = next((word for word in args if word in COMMANDS), None)
    if command is None:
        asked = not args or args[0] in ("-h", "--help")
        lines = [f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items()]
        usage = "usage: lit-optim COMMAND [--help]" if asked else f"error: no command {args[0]!r}"
        print(usage, "", *lines, sep="\n", file=sys.stdout if asked else sys.stderr)
        raise SystemExit(0 if asked else 2)
    if "" not in sys.path:  # as `python -m` does, so that a `class_path` can name the user's files
        sys.path.append("")
    try:
        import_quickly(COMMANDS[command][0]).run(args)
    except (InputError, TrainingStopped, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
