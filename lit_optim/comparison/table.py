"""What two or more runs differ in, and whether the later ones learn as well as the first."""

import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lit_optim.comparison.run import Run
from lit_optim.errors import require
from lit_optim.tables import align

LOWER_IS_BETTER = r"loss|err|nll|bpb|bits|ppl|perplexity|mse|mae|entropy|\bfid\b|\b[wc]er\b"
HIGHER_IS_BETTER = (
    r"acc|match|f1|auc|auroc|precision|recall|reward|bleu|rouge|iou|dice|\br2\b|\bmap\b"
)
NOT_QUALITY = re.compile(
    r"(throughput|gpu|cpu|time|compile|ema|batch_size\w*|\w+_guard|\w+_refinement)/"
    r"|epoch$|hp_metric$|lr-|.*learning_rate$"
)
UNIMPORTANT_SETTINGS = ("ckpt_path", "trainer.default_root_dir")


@dataclass
class Metric:
    name: str
    mode: str | None  # min or max

    def best(self, run: Run) -> float:
        values = [value for value in run.values(self.name) if not math.isnan(value)]
        return (min if self.mode == "min" else max)(values, default=math.nan)

    def worse_by(self, value: float, other: float) -> float:
        return value - other if self.mode == "min" else other - value


def metric(name: str, runs: Sequence[Run], mode: str | None = None) -> Metric:
    """Its direction is that of a callback which monitors it, or else follows from its name."""
    for run in runs:
        for key, value in run.settings.items():
            if key.endswith(".monitor") and value.lower() == name:
                mode = mode or run.settings.get(key.replace(".monitor", ".mode"))
    words = re.sub("[_/]", " ", name.lower())
    for guess, pattern in (("min", LOWER_IS_BETTER), ("max", HIGHER_IS_BETTER)):
        mode = mode or (guess if re.search(pattern, words) else None)
    return Metric(name, mode)


def quality_keys(runs: Sequence[Run]) -> list[str]:
    return sorted({key for run in runs for key in run.scalars if not NOT_QUALITY.match(key)})


def default_metric(runs: Sequence[Run]) -> str:
    """The one that checkpoints are chosen by, or the only one that validation logs."""
    keys = quality_keys(runs)
    monitored = {
        v.lower()
        for key, v in runs[0].settings.items()
        if key.endswith(".monitor") and v.lower() in keys
    }
    choices = monitored or {
        key for key in keys if key.startswith("val") and " afterwards" not in key
    }
    require(len(choices) == 1, f"Choose a --metric from: {', '.join(keys)}.")
    return choices.pop()


def side_by_side(runs: Sequence[Run], chosen: Metric | None, target: float | None) -> str:
    rows = [["", *(run.name for run in runs)]]
    for section in (_settings(runs), _costs(runs), _quality(runs, chosen, target)):
        if filled := [row for row in section if set(row[1:]) != {"-"}]:
            rows += [[""] * len(rows[0]), *filled]
    return align(rows, numbers=range(1, len(rows[0])))


def regressions(runs: Sequence[Run], chosen: Metric, tolerance: float) -> list[str]:
    """By final value, against the first run's."""
    first, *others = (run.values(chosen.name)[-1] for run in runs)
    require(not math.isnan(first), f"{runs[0].name} ends with {chosen.name} at NaN.")
    return [
        f"Regression: {run.name} ends with {chosen.name} at {value:.4g}, against {first:.4g} in "
        f"{runs[0].name}. The tolerance is {tolerance:g}."
        for run, value in zip(runs[1:], others, strict=True)
        # Loggers keep float32, so a difference of exactly the tolerance may read a little more.
        if not chosen.worse_by(value, first) <= tolerance + 1e-6 * abs(first)
    ]


def _settings(runs: Sequence[Run]) -> Iterator[list[str]]:
    for key in sorted({key for run in runs for key in run.settings} - {*UNIMPORTANT_SETTINGS}):
        values = [run.settings.get(key, "-") for run in runs]
        unset = set(values) <= {"-", "null", "false"}
        if len(set(values)) > 1 and not unset:
            yield [key, *(value if len(value) <= 40 else f"...{value[-37:]}" for value in values)]


def _costs(runs: Sequence[Run]) -> Iterator[list[str]]:
    def summary(key: str, reduce: Callable[[list[float]], float]) -> list[float | None]:
        return [reduce(run.values(key)) if run.values(key) else None for run in runs]

    rates = summary("throughput/samples_per_sec", statistics.median)
    points = [[point for series in run.scalars.values() for point in series] for run in runs]
    yield _row("samples/s (median)", rates, ",.1f")
    yield _row(
        "  times the first", [rate and rates[0] and rate / rates[0] for rate in rates], ".2f"
    )
    yield _row("tokens/s (median)", summary("throughput/tokens_per_sec", statistics.median), ",.0f")
    yield _row("steps", [max((p.step + 1 for p in each), default=None) for each in points], ",")
    yield _row(
        "wall time, s",
        [max((p.seconds or 0 for p in each), default=0) or None for each in points],
        ",.1f",
    )
    yield _row("peak GPU memory, GiB", summary("gpu/memory_gib", max), ".2f")
    yield _row("peak host memory, GiB", summary("cpu/memory_gib", max), ".2f")
    yield _row("GPU energy, Wh", summary("gpu/energy_wh", max), ".2f")


def _quality(
    runs: Sequence[Run], chosen: Metric | None, target: float | None
) -> Iterator[list[str]]:
    for key in sorted({*quality_keys(runs), *([chosen.name] if chosen else [])}):
        each = chosen if chosen and chosen.name == key else metric(key, runs)
        yield _row(
            f"{key}, final", [r.values(key)[-1] if r.values(key) else None for r in runs], ".4g"
        )
        if each.mode:
            yield _row(
                f"{key}, best", [each.best(r) if r.values(key) else None for r in runs], ".4g"
            )
    if chosen and target is not None:
        cells = []
        for run in runs:
            reached = (
                p
                for p in run.scalars[chosen.name]
                if chosen.worse_by(p.value, target) <= 1e-6 * abs(target)
            )
            point = next(reached, None)
            seconds = f"{point.seconds:,.1f} s, " if point and point.seconds is not None else ""
            cells.append(f"{seconds}step {point.step + 1:,}" if point else "never")
        yield [f"{chosen.name} reaches {target:g}", *cells]


def _row(label: str, values: Sequence[float | None], layout: str) -> list[str]:
    return [label, *("-" if value is None else format(value, layout) for value in values)]
