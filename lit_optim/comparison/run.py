"""Reading a run's folder: its settings, and the scalars of its TensorBoard or CSV logger."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from lit_optim.errors import InputError, require

EVENTS = "events.out.tfevents.*"


class Point(NamedTuple):
    step: int
    value: float
    seconds: float | None  # that the run had been going, without the gaps before its resumes


@dataclass
class Run:
    name: str
    settings: dict[str, str]
    scalars: dict[str, list[Point]]

    def values(self, key: str) -> list[float]:
        return [point.value for point in self.scalars.get(key, [])]


def read_run(path: str) -> Run:
    folder = Path(path).expanduser()
    require(folder.is_dir(), f"There is no run folder at {path}.")
    if not _has_scalars(folder):
        inside = sorted(
            {file.parent for name in (EVENTS, "metrics.csv") for file in folder.rglob(name)}
        )
        require(bool(inside), f"{path} has no TensorBoard events and no metrics.csv.")
        require(
            len(inside) == 1,
            f"{path} holds several runs. Name one: {', '.join(map(str, inside[:8]))}",
        )
        folder = inside[0]

    scalars: dict[str, list[Point]] = defaultdict(list)
    for key, point in (
        _events(folder) if any(folder.glob(EVENTS)) else _table(folder / "metrics.csv")
    ):
        points = scalars[key]
        while points and points[-1].step >= point.step:  # a resumed run does some steps again
            points.pop()
        points.append(point)
    return Run(path, _settings(folder), dict(scalars))


def _has_scalars(folder: Path) -> bool:
    return any(folder.glob(EVENTS)) or (folder / "metrics.csv").is_file()


def _events(folder: Path) -> Iterator[tuple[str, Point]]:
    earlier = 0.0
    for file in sorted(folder.glob(EVENTS)):
        start, seconds = math.inf, 0.0
        for event in LegacyEventFileLoader(str(file)).Load():
            start = min(start, event.wall_time)
            seconds = event.wall_time - start
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    yield value.tag, Point(event.step, value.simple_value, earlier + seconds)
        earlier += seconds


def _table(file: Path) -> Iterator[tuple[str, Point]]:
    with file.open(encoding="utf-8-sig", errors="replace", newline="") as lines:
        reader = csv.DictReader(lines)
        require(
            "step" in (reader.fieldnames or []),
            f"{file} is not as CSVLogger writes it: its first line needs a `step` column, "
            "between commas.",
        )
        for row in reader:
            try:
                cells = {key: float(cell) for key, cell in row.items() if cell and cell.strip()}
                step = int(cells.pop("step")) if cells else 0
            except (ValueError, KeyError, AttributeError) as error:
                raise InputError(
                    f"{file}, line {reader.line_num}: every cell must be a number, "
                    f"and `step` is needed ({error})."
                ) from error
            yield from ((key, Point(step, value, None)) for key, value in cells.items())


def _settings(folder: Path) -> dict[str, str]:
    for file in (folder / "config.yaml", folder / "hparams.yaml"):
        if file.is_file():
            try:  # this loader builds nothing but text, whatever tags the file has
                return dict(_flatten(yaml.load(file.read_bytes(), yaml.BaseLoader) or {}, ""))
            except yaml.YAMLError as error:
                raise InputError(f"{file} is not YAML: {error}") from error
    return {}


def _flatten(item: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(item, dict):
        for key, value in item.items():
            yield from _flatten(value, name if key == "init_args" else f"{name}.{key}".lstrip("."))
    elif isinstance(item, list) and any(isinstance(entry, dict) for entry in item):
        seen: list[str] = []
        for place, entry in enumerate(item):  # callbacks go by class, not by their place
            kind = entry.get("class_path") if isinstance(entry, dict) else None
            label = kind.rpartition(".")[2] if kind else str(place)
            seen.append(label)
            label += f"_{seen.count(label)}" * (seen.count(label) > 1)
            if kind:
                yield f"{name}.{label}", "yes"
                entry = entry.get("init_args", {})
            yield from _flatten(entry, f"{name}.{label}")
    else:
        yield name, f"[{', '.join(map(str, item))}]" if isinstance(item, list) else str(item)
