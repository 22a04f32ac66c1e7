"""The tuner's result: a table, a YAML overlay, JSON and a TensorBoard chart."""

import dataclasses
import json
import math
import textwrap
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml

from lit_optim.diagnosis.findings import Times
from lit_optim.errors import require
from lit_optim.tables import align
from lit_optim.tuning.facts import Facts
from lit_optim.tuning.project import Settings, callback_specs

SIGNATURE = "Written by lit-optim tune"


@dataclass
class Row:
    """One trial. `speedup` is over the best settings before it, `cumulative` over the baseline."""

    label: str
    verdict: str = ""
    change: Settings = field(default_factory=dict)
    samples_per_sec: float | None = None
    speedup: float | None = None
    noise: float | None = None
    cumulative: float | None = None
    memory_gib: float | None = None
    loss_error: float | None = None
    gradient_error: float | None = None
    startup_sec: float | None = None

    @property
    def kept(self) -> bool:
        return self.verdict == "kept"

    def ending(self, verdict: str) -> "Row":
        self.verdict = verdict
        return self


@dataclass
class Report:
    """`samples_per_sec` is what a fit with `settings` is predicted to reach on one device."""

    facts: Facts
    times: Times
    rows: list[Row]
    settings: Settings
    samples_per_sec: float
    speedup: float
    startup_sec: float
    seconds: float

    def __str__(self) -> str:
        total = sum(self.times.values())
        phases = [
            f"{key} {sec / total:.0%}" for key, sec in self.times.items() if sec > total / 100
        ]
        lines = [f"On {self.facts.machine}, a step was: {', '.join(phases)}.", ""]
        head = ["", "samples/s", "speed-up", "cumulative", "GiB", "deviation", "whole run", ""]
        lines += [align([head, *map(self._cells, self.rows)], numbers=range(1, 7)), ""]
        if self.facts.left_out:
            lines.append(f"Trials ran without your {', '.join(self.facts.left_out)}.")
        if math.isinf(self.facts.planned_samples):
            lines.append("The run's length is unknown, so any start-up counts as repaid.")
        if self.facts.ranks > 1:
            lines.append(f"Trials ran on one of the run's {self.facts.ranks} devices.")
        return "\n".join([*lines, self.summary()])

    def summary(self) -> str:
        if not self.settings:
            return "Nothing helped beyond the noise, so nothing is changed."
        whole = self._duration(self.samples_per_sec, self.startup_sec)
        return (
            f"Tuned: {self.speedup:.2f} times as fast, at {self.samples_per_sec:,.1f} samples/s"
            + (f"; {whole} of training." if whole else ".")
        )

    def overlay(self) -> str:
        """YAML for a second `--config`. It appends to the callbacks, so the run's own stay."""
        notes = [f"{SIGNATURE} on {self.facts.machine}.", self.summary()]
        notes += [
            f"  {row.label}: {f'{row.speedup:.2f} times' if row.kept else row.verdict}"
            for row in self.rows[1:]
        ]
        trainer = {key: value for key, value in self.settings.items() if key == "precision"}
        if specs := callback_specs(self.settings, self.facts.ranks):
            trainer["callbacks+"] = [
                {"class_path": f"lit_optim.callbacks.{kind.__name__}", "init_args": arguments}
                for kind, arguments in specs
            ]
        comments = textwrap.indent("\n".join(notes), "# ")
        settings = yaml.safe_dump({"trainer": trainer} if trainer else {}, sort_keys=False)
        return f"{comments}\n{settings}"

    def write(self, output: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        check_output(output)
        _, record, chart = companions(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(self.overlay(), encoding="utf-8")
        data = {"about": SIGNATURE, **dataclasses.asdict(self)}
        data["rows"] = [
            dataclasses.asdict(row) | {"projected_sec": self._projected_sec(row)}
            for row in self.rows
        ]
        # JSON has no infinity.
        plain = json.loads(json.dumps(data), parse_constant=lambda _: None)
        record.write_text(json.dumps(plain, indent=2), encoding="utf-8")
        for old in chart.glob("events.*.lit_optim_tune"):
            old.unlink()
        with SummaryWriter(str(chart), filename_suffix=".lit_optim_tune") as writer:
            writer.add_text("tune/table", textwrap.indent(str(self), "    "))
            for step, row in enumerate(self.rows):
                if row.cumulative is not None:
                    writer.add_scalar("tune/speedup_of_each_trial", row.cumulative, step)
                if row.kept or not step:
                    writer.add_scalar("tune/speedup_so_far", row.cumulative, step)

    def _projected_sec(self, row: Row) -> float | None:
        if not row.samples_per_sec:
            return None
        return self.facts.planned_samples / row.samples_per_sec + (row.startup_sec or 0)

    def _duration(self, rate: float | None, startup_sec: float | None) -> str:
        seconds = self._projected_sec(Row("", samples_per_sec=rate, startup_sec=startup_sec))
        return (
            str(timedelta(seconds=math.ceil(seconds))) if seconds and math.isfinite(seconds) else ""
        )

    def _cells(self, row: Row) -> list[str]:
        def shown(value: Any, layout: str) -> str:
            return "" if value is None else format(value, layout)

        return [
            row.label,
            shown(row.samples_per_sec, ",.1f"),
            shown(row.speedup, ".2f"),
            shown(row.cumulative, ".2f"),
            shown(row.memory_gib, ".2f"),
            shown(row.gradient_error, ".1%"),
            self._duration(row.samples_per_sec, row.startup_sec),
            row.verdict,
        ]


def companions(output: Path) -> tuple[Path, Path, Path]:
    """The overlay, the JSON record and the TensorBoard folder."""
    return output, output.with_suffix(".json"), output.with_name(f"{output.stem}_tensorboard")


def check_output(output: Path) -> None:
    """An earlier result may be replaced, and nothing else."""
    require(output.suffix.lower() in (".yaml", ".yml"), f"The output {output} must end in .yaml.")
    for path in companions(output)[:2]:
        require(
            not path.exists() or (path.is_file() and SIGNATURE.encode() in path.read_bytes()[:200]),
            f"{path} exists and is not the tuner's. Choose another output.",
        )
