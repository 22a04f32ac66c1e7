"""Reading a table of formulas and critical temperatures."""

import collections
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from lit_optim.errors import require
from lit_optim.models.formula_vae.batches import Sample
from lit_optim.models.formula_vae.formulas import Unusable, parse
from lit_optim.training.records import table_records

# The first of these that a table has. NIMS calls its formulas `element`.
FORMULA_COLUMNS = ("formula", "chemical formula", "composition", "material", "compound", "element")
# A bare `Tc` comes last, since a table with a column for each element has one for technetium.
TC_COLUMNS = tuple(
    name + unit
    for name in ("critical temperature", "critical_temperature", "critical_temp", "t_c", "tc")
    for unit in (" (k)", "(k)", " [k]", "[k]", "/k", " / k", ", k", "_k", "")
)
# NIMS has a line of descriptions, with "chemical formula", above its column names.
HEADER_WORDS = ("formula", "element", "composition", "material", "compound", *TC_COLUMNS)
KELVIN = re.compile(r"\s*(\d*[.,]?\d+(?:e[-+]?\d+)?)\.?\s*k?\s*", re.IGNORECASE | re.ASCII)
HIGHEST_TC, MAX_ROWS, SHOWN_CHARACTERS = 1000, 1_000_000, 200


class Table(NamedTuple):
    """`notes` has the line, the text and the reason for each row that was left out or changed."""

    path: Path
    columns: list[Any]
    samples: list[Sample]
    notes: list[tuple[int, str, str]]

    def summary(self) -> str:
        counts = collections.Counter(reason for *_, reason in self.notes)
        lines = (f"{count:>8,} {reason}" for reason, count in counts.most_common())
        formula, tc = self.columns or ("formula", None)
        source = f"the columns {formula!r} and {tc!r}" if tc else f"{formula!r}, with no Tc"
        return "\n".join([f"{self.path}: {len(self.samples):,} usable rows in {source}.", *lines])

    def listing(self) -> str:
        return "".join(
            f"line {line}: {reason}: {text[:SHOWN_CHARACTERS]!r}\n"
            for line, text, reason in self.notes
        )


def read(path: str, needs_tc: bool) -> Table:
    table = Table(Path(path).expanduser(), [], [], [])
    require(table.path.is_file(), f"There is no file {table.path}.")
    for count, (place, fields) in enumerate(table_records(table.path, HEADER_WORDS)):
        require(count < MAX_ROWS, f"{table.path} has over {MAX_ROWS:,} rows.")
        if not count:
            table.columns.extend(_columns(table.path, fields, needs_tc))
        text, tc = (fields.get(name) or "" for name in table.columns)
        line = int(place.rpartition(":")[2])
        try:
            formula = parse(text)
            kelvin = _kelvin(tc) if needs_tc or tc.strip() else math.nan
        except Unusable as reason:
            table.notes.append((line, text, f"left out: {reason}"))
        else:
            table.samples.append(Sample(formula, kelvin, line))
            table.notes.extend((line, text, f"used: {change}") for change in formula.changes)
    require(bool(table.samples), table.summary())
    return table


def _columns(path: Path, fields: dict[str, Any], needs_tc: bool) -> tuple[Any, Any]:
    formula, tc = (
        next((name for name in names if name in fields), None)
        for names in (FORMULA_COLUMNS, TC_COLUMNS)
    )
    for name, found in (("formula", formula), ("Tc", tc or not needs_tc)):
        require(bool(found), f"{path} has no column named {name}. It has {[*fields]}.")
    return formula, tc


def _kelvin(text: str) -> float:
    number = KELVIN.fullmatch(text[:SHOWN_CHARACTERS])
    if not number or (tc := float(number[1].replace(",", "."))) > HIGHEST_TC:
        raise Unusable(f"Tc is not a number from 0 to {HIGHEST_TC} K")
    return tc
