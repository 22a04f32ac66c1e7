"""What the benchmarks share: where the data is, and how results are printed."""

import logging
import os
import statistics
import subprocess
import sys
import warnings
from pathlib import Path

import torch

from lit_optim.hardware.device import clock, default_device, device_name

DATA = Path(os.environ.get("LIT_OPTIM_DATA", Path(__file__).parents[2] / "shared" / "data"))
DEVICE = default_device()
BARE = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def quiet():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def lit_optim(*args):
    """The output of one command, run as a user would."""
    command = [sys.executable, "-m", "lit_optim", *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def peak_memory_gib(*args):
    """Of the process that runs one command."""
    command = [sys.executable, "-m", "lit_optim", *map(str, args)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 2**20


def machine():
    return f"{device_name(DEVICE)}, torch {torch.__version__}"


def spread(values, digits=1):
    """The median, then the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def row(what, measured, target="", met=None):
    """One line of a Markdown table."""
    verdict = "" if met is None else "met" if met else "MISSED"
    print(f"| {what} | {measured} | {target} | {verdict} |", flush=True)


def header(title):
    print(
        f"\n### {title}\n\n{machine()}\n\n| | Measured | Target | |\n|---|---|---|---|", flush=True
    )


def race(sides, repeats):
    """Seconds for each of the named functions, which take turns, and their results."""
    seconds, results = {name: [] for name in sides}, {}
    for _ in range(repeats):
        for name, side in sides.items():
            start = clock(DEVICE)
            results[name] = side()
            seconds[name].append(clock(DEVICE) - start)
    return seconds, results


def speedup_row(what, slow, fast, target=None):
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    met = statistics.median(ratios) >= target if target else None
    row(what, spread(ratios, 2), target or "", met)
