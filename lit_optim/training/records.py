"""Reading files a piece at a time: text, and the rows of JSONL, Parquet, CSV and TSV."""

import csv
import itertools
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lit_optim.errors import InputError, import_extra, require

JSON_LINES, TABLES, PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), ".parquet"
MAX_LINE, MAX_DOCUMENT = 2**26, 2**31
TEXT_PIECE_CHARACTERS = 2**16
TITLE_LINES = 20  # a table's header must be among its first lines
Record = tuple[str, dict[str, Any]]  # where it is, and its fields by lower-case name


def files_at(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or all that a folder holds apart from hidden ones."""
    root = Path(path).expanduser()
    require(root.exists(), f"There is no file or folder {root}.")
    if not root.is_dir():
        return [root]
    inside = (file for file in sorted(root.rglob("*")) if file.is_file())
    files = [f for f in inside if not any(part[0] == "." for part in f.relative_to(root).parts)]
    require(bool(files), f"The folder {root} is empty.")
    return files


def has_records(file: Path) -> bool:
    return file.suffix.lower() in (*JSON_LINES, *TABLES, PARQUET)


def text_pieces(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as text:
        while piece := _decoded(file, text.read, TEXT_PIECE_CHARACTERS):
            yield piece + _decoded(file, text.readline, TEXT_PIECE_CHARACTERS)


def records(file: Path, columns: Collection[str]) -> Iterator[Record]:
    """A table's header is its first line with one of `columns`. Blank rows are left out."""
    suffix = file.suffix.lower()
    require(has_records(file), f"{file} must be a .jsonl, .parquet, .csv or .tsv file.")
    reader = _parquet if suffix == PARQUET else _table if suffix in TABLES else _json_lines
    for place, fields in reader(file, columns):
        require(isinstance(fields, dict), f"{place}: each line must hold one JSON object.")
        yield place, lower_keys(fields)


def table_records(file: Path, columns: Collection[str], errors: str = "strict") -> Iterator[Record]:
    """As `records`, for a file that is CSV or TSV whatever its name. `errors` is as for `open`."""
    return ((place, lower_keys(fields)) for place, fields in _table(file, columns, errors))


def lower_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items()}


def json_document(file: Path) -> Any:
    """The one JSON value that a file holds, or None if it holds one on each line."""
    require(file.stat().st_size <= MAX_DOCUMENT, f"{file} is over 2 GiB. Save it as JSON Lines.")
    try:
        return json.loads("".join(text_pieces(file)))
    except json.JSONDecodeError as error:
        message = f"{file}:{error.lineno}: {error.msg} at column {error.colno}."
        require(error.msg == "Extra data", message)
        return None


def _decoded(file: Path, read: Any, size: int) -> str:
    try:
        return read(size)
    except UnicodeDecodeError:
        with file.open(encoding="utf-8", errors="replace") as text:
            lines = iter(lambda: text.readline(MAX_LINE), "")
            number = next(n for n, line in enumerate(lines, 1) if "\ufffd" in line)
        raise InputError(f"{file}:{number}: this is not UTF-8. Save the file as UTF-8.") from None


def _lines(file: Path, errors: str = "strict") -> Iterator[str]:
    with file.open(encoding="utf-8-sig", errors=errors) as text:
        lines = iter(lambda: _decoded(file, text.readline, MAX_LINE), "")
        for number, line in enumerate(lines, 1):
            require(len(line) < MAX_LINE, f"{file}:{number}: the line is over 64 MiB long.")
            yield line


def _json_lines(file: Path, _: Collection[str]) -> Iterator[Record]:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            try:
                yield f"{file}:{number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"{file}:{number}: {error.msg} at column {error.colno}. Each line must hold "
                    "one JSON object."
                ) from None


def _table(file: Path, columns: Collection[str], errors: str = "strict") -> Iterator[Record]:
    lines = _lines(file, errors)
    for skipped, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):  # noqa: B007
        marks = "\t,;|" if file.suffix.lower() == ".tsv" else ",\t;|"  # the first wins a tie
        splits = {mark: next(csv.reader([line], delimiter=mark), []) for mark in marks}
        mark = max(splits, key=lambda mark: len(splits[mark]))
        if set(lower_keys(dict.fromkeys(names := splits[mark]))) & set(columns):
            break
    else:
        raise InputError(f"{file} has no header with a column named {' or '.join(columns)}.")
    csv.field_size_limit(MAX_LINE)
    rows = csv.reader(lines, delimiter=mark, strict=True, skipinitialspace=f"{mark} " in line)
    try:
        for row in (row for row in rows if any(cell.strip() for cell in row)):
            place = f"{file}:{skipped + rows.line_num}"
            require(
                not any(row[len(names) :]),
                f"{place}: the row has more fields than the header. Quote any that hold {mark!r}.",
            )
            yield place, dict(itertools.zip_longest(names, row[: len(names)]))
    except csv.Error as error:
        raise InputError(f"{file}:{skipped + rows.line_num}: {error}.") from None


def _parquet(file: Path, columns: Collection[str]) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", "gpt")
    try:
        table = parquet.ParquetFile(file)
    except ValueError as error:
        raise InputError(f"{file} is not a Parquet file: {error}") from None
    wanted = [name for name in table.schema_arrow.names if name.strip().lower() in columns]
    batches = table.iter_batches(256, columns=wanted or None)
    try:
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{file}, row {number}", row
    except OSError as error:
        raise InputError(f"{file} is damaged: {error}") from None
