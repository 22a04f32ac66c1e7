"""`lit-optim compare`."""

import argparse

from lit_optim.comparison import table
from lit_optim.comparison.run import read_run
from lit_optim.errors import require

AMBIGUOUS_TOLERANCE = 0.5  # for a metric from 0 to 1, this much was surely meant as points


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-optim compare",
        description="Show runs side by side. With --tolerance, exit with status 1 if one of them "
        "ends worse than the first.",
    )
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="A folder such as lightning_logs/version_0")
    add("--metric", type=str.lower, help="To judge by. Default: the one that checkpoints monitor")
    add("--mode", choices=["min", "max"], help="Which is better, where the name does not say")
    add("--tolerance", type=float, help="In the metric's units: 0.005 is half a point of accuracy")
    add("--target", type=float, help="Also show when each run first reached this value")
    options = parser.parse_args(args[1:])
    require(len(options.runs) > 1, "Name two or more run folders.")
    runs = [read_run(path) for path in options.runs]

    tolerance, chosen = options.tolerance, None
    if options.metric or tolerance is not None or options.target is not None:
        chosen = table.metric(options.metric or table.default_metric(runs), runs, options.mode)
        for each in runs:
            logged = ", ".join(table.quality_keys([each])) or "no metric"
            require(
                chosen.name in each.scalars, f"{each.name} has no {chosen.name}. It has {logged}."
            )
        require(bool(chosen.mode), f"Is a lower or a higher {chosen.name} better? Pass --mode.")
    if chosen and tolerance is not None:
        require(tolerance >= 0, f"The tolerance cannot be {tolerance}.")
        share = chosen.mode == "max" and all(0 <= v <= 1 for v in runs[0].values(chosen.name))
        require(
            not share or tolerance < AMBIGUOUS_TOLERANCE,
            f"{chosen.name} runs from 0 to 1. For {tolerance:g} points, pass --tolerance "
            f"{tolerance / 100:g}.",
        )

    print(table.side_by_side(runs, chosen, options.target))
    if chosen and tolerance is not None:
        found = table.regressions(runs, chosen, tolerance)
        print(
            "", *found or [f"{chosen.name} is within {tolerance:g} of the first run's."], sep="\n"
        )
        if found:
            raise SystemExit(1)
