"""Reading a run's folder: its settings, and the scalars of its TensorBoard or CSV logger."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from lit_optim.errors import InputError, require
from lit_optim.training.records import table_records

EVENTS = "events.out.tfevents.*"


class Point(NamedTuple):
    step: int
    value: float
    seconds: float | None  # that the run had been going, without the gaps before its resumes


Part = list[tuple[str, Point]]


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
    tensorboard = any(folder.glob(EVENTS))
    for part in _events(folder) if tensorboard else _stages(list(_table(folder / "metrics.csv"))):
        trained = {key: points[-1].step for key, points in scalars.items()}
        evaluation = trained and len({point.step for _, point in part}) == 1
        for key, point in part:
            key = key.lower()
            if evaluation:  # of the best checkpoint, perhaps, so it is not how training ended
                key += " afterwards" * (key in trained and key != "epoch")
                point = point._replace(step=max(trained.values()))
            points = scalars[key]
            while points and points[-1].step >= point.step:  # a resumed run does some steps again
                points.pop()
            points.append(point)
    return Run(path, _settings(folder), dict(scalars))


def _has_scalars(folder: Path) -> bool:
    return any(folder.glob(EVENTS)) or (folder / "metrics.csv").is_file()


def _events(folder: Path) -> Iterator[Part]:
    """Each call of the Trainer writes a file of its own."""
    earlier = 0.0
    for file in sorted(folder.glob(EVENTS)):
        start, seconds, part = math.inf, 0.0, []
        for event in LegacyEventFileLoader(str(file)).Load():
            start = min(start, event.wall_time)
            seconds = event.wall_time - start
            for value in event.summary.value:
                if value.HasField("simple_value") and value.tag != "hp_metric":
                    part.append(
                        (value.tag, Point(event.step, value.simple_value, earlier + seconds))
                    )
        earlier += seconds
        yield part


def _stages(rows: Part) -> list[Part]:
    """After a fit, Lightning logs at the step and the epoch that would have come next."""
    epochs = {point.step: point.value for key, point in rows if key == "epoch"}
    last = max(epochs, default=0)
    if epochs.get(last - 1, math.inf) + 1 == epochs.get(last) and last > epochs[last]:
        return [[row for row in rows if (row[1].step == last) is late] for late in (False, True)]
    return [rows]


def _table(file: Path) -> Iterator[tuple[str, Point]]:
    """CSVLogger's file, also after a spreadsheet has saved it. Columns of notes are passed over."""
    columns: dict[str, dict[str, float]] = defaultdict(dict)
    unreadable: dict[str, str] = {}
    for place, fields in table_records(file, ["step"], errors="replace"):
        for name, cell in fields.items():
            try:
                if cell and cell.strip():
                    columns[name][place] = float(cell)
            except ValueError:
                unreadable.setdefault(name, f"{place}: {name} is {cell!r}")
    for name, values in columns.items():
        require(name not in unreadable, f"{unreadable.get(name)}, which is not a number.")
        for place, value in values.items() if name != "step" else ():
            require(place in columns.get("step", ()), f"{place}: the row has no step.")
            yield name, Point(int(columns["step"][place]), value, None)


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
