"""`lit-optim tune` on five ordinary projects: real fits with and without its overlay, and a grid.

The grid has every combination of the levers that were tried and not rejected. The three that are
slow to try (compilation, threads, activation checkpointing) are then added to its best in turn.
"""

import argparse
import functools
import itertools
import json
import math
import re
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import header, lit_optim, row, spread
from lit_optim.tuning.command import build
from lit_optim.tuning.runner import TrialFailed
from lit_optim.tuning.search import Side, runners_for
from lit_optim.tuning.trial_fit import Request

PROJECTS = {path.stem: path for path in sorted(Path(__file__).with_name("projects").glob("*.yaml"))}
FIT_SEC, FINALISTS = 10, 3
ADDED_LAST = ("compile", "threads", "checkpointing")


def fit_rate(folder, *configs):
    output = lit_optim(
        "fit",
        *(f"--config={config}" for config in configs),
        f"--trainer.default_root_dir={folder}",
        f"--trainer.max_time=00:00:00:{FIT_SEC}",
        "--trainer.min_steps=12",
        "--trainer.callbacks+=lit_optim.callbacks.ThroughputLogger",
        "--trainer.callbacks.mfu=false",
    )
    return float(re.findall(r"throughput +([\d,.]+)", output)[-1].replace(",", ""))


def best_of_grid(config, record):
    """How many settings were tried, and how much faster the best is than the tuner's."""
    axes = {}
    for trial in record["rows"][1:]:
        if trial["speedup"] and trial["change"] not in axes.setdefault(min(trial["change"]), [{}]):
            axes[min(trial["change"])].append(trial["change"])
    last = [change for key in ADDED_LAST for change in axes.pop(key, [{}])[1:]]
    grid = [functools.reduce(dict.__or__, changes) for changes in itertools.product(*axes.values())]

    with runners_for(functools.partial(build, [f"--config={config}"])) as (first, second):

        def started(runner, settings):
            return Side(runner, settings, runner.start(Request(settings), math.inf, math.inf))

        def against_tuned(settings, turns):
            try:
                side = started(second, settings)
                ratios = [side.turn(0.25) / tuned.turn(0.25) for _ in range(turns)]
            except TrialFailed:
                return 0
            second.stop()
            return statistics.geometric_mean(ratios)

        tuned = started(first, record["settings"])
        ranked = sorted(grid, key=lambda settings: -against_tuned(settings, 2))
        finalists = [*ranked[:FINALISTS], *(ranked[0] | change for change in last)]
        others = [settings for settings in finalists if settings != record["settings"]]
        return len(grid) + len(last), max([1, *(against_tuned(each, 10) for each in others)])


def measure(name, grid):
    config = PROJECTS[name]
    with tempfile.TemporaryDirectory() as folder:
        overlay = Path(folder, "tuned.yaml")
        lit_optim("tune", "--config", config, "--output", overlay)
        record = json.loads(overlay.with_suffix(".json").read_text())
        pairs = [(fit_rate(folder, config, overlay), fit_rate(folder, config)) for _ in range(3)]
    ratios = [tuned / plain for tuned, plain in pairs]
    speedup = statistics.median(ratios)
    kept = "; ".join(trial["label"] for trial in record["rows"] if trial["verdict"] == "kept")
    row(f"{name}: kept, in {record['seconds']:.0f} s", kept)
    row(f"{name}: speed-up of a real fit", spread(ratios, 2), 1, speedup >= 1)
    row(f"{name}: predicted speed-up", f"{record['speedup']:.2f}")
    shares = [record["samples_per_sec"] / tuned for tuned, _ in pairs]
    met = abs(statistics.median(shares) - 1) <= 0.1
    row(f"{name}: predicted rate over a real fit's", spread(shares, 2), "0.9 to 1.1", met)
    if grid:
        count, best = best_of_grid(config, record)
        row(f"{name}: share of the best of {count}", f"{1 / best:.2f}", 0.9, 1 / best >= 0.9)
    return speedup


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--projects", nargs="+", choices=PROJECTS, default=list(PROJECTS))
    parser.add_argument("--no-grid", action="store_true")
    arguments = parser.parse_args()
    header("The tuner")
    mean = statistics.geometric_mean(measure(p, not arguments.no_grid) for p in arguments.projects)
    row("geometric mean", f"{mean:.2f}", 2, mean >= 2)
