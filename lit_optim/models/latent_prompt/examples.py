"""Questions about a context: from SQuAD's JSON, from a table of rows, or generated."""

import ast
import hashlib
import itertools
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lit_optim.errors import InputError, require
from lit_optim.training.records import Record, json_document, lower_keys, records

COLUMNS = ("context", "question", "answers", "answer", "title")
NESTED = re.compile(r"""\s*([\[{]+\s*['"]|\[\]\s*$)""")  # a list or an object in a table's cell
LOOK_UP = {
    "city": ("Paris", "Rome", "Tokyo", "Berlin"),
    "pet": ("cat", "dog", "fish", "horse"),
    "color": ("red", "blue", "green", "yellow"),
    "drink": ("tea", "milk", "water", "coffee"),
}


class Example(NamedTuple):
    """`context` and `question` are one line each. The first of `answers` is the target."""

    context: str
    question: str
    answers: tuple[str, ...]
    article: int  # a digest of the title, or else of the context

    def lines(self) -> tuple[str, str]:
        return f"Context: {self.context}\n", f"Question: {self.question}\n"

    def text(self) -> str:
        """What an encoder reads. The question comes first, so that no cut reaches it."""
        return "".join(reversed(self.lines()))


def look_up_task() -> list[Example]:
    """A question on each field of every possible record. Each record has its own field order."""
    examples, shuffler = [], random.Random(0)
    for values in itertools.product(*LOOK_UP.values()):
        fields = shuffler.sample(list(zip(LOOK_UP, values, strict=True)), len(values))
        context = " ".join(f"The {name} is {value}." for name, value in fields)
        examples += [
            Example(context, f"What is the {name}?", (value,), _digest(context))
            for name, value in fields
        ]
    return examples


def read(path: str) -> list[Example]:
    """Every question in file order, with or without answers."""
    file = Path(path).expanduser()
    require(file.is_file(), f"There is no file at {path}.")
    examples = [_example(place, fields) for place, fields in _rows(file)]
    require(bool(examples), f"{path} has no questions.")
    return examples


def _rows(file: Path) -> Iterator[Record]:
    document = json_document(file) if file.suffix.lower() == ".json" else None
    if isinstance(document, dict):
        document = lower_keys(document).get("data", [document])
    if document is None:
        yield from records(file, COLUMNS)
        return
    for number, entry in enumerate(_objects(document, str(file)), 1):
        place = f"{file}, entry {number}"
        if "paragraphs" not in entry:
            yield place, entry
            continue
        for index, paragraph in enumerate(_objects(entry["paragraphs"], place), 1):
            where = f"{place}, paragraph {index}"
            for question in _objects(paragraph.get("qas"), f"{where}, qas"):
                yield where, entry | paragraph | question


def _objects(value: Any, place: str) -> list[dict[str, Any]]:
    require(
        isinstance(value, list) and all(isinstance(item, dict) for item in value),
        f"{place}: expected a list of JSON objects, and found {str(value)[:60]}.",
    )
    return list(map(lower_keys, value))


def _example(place: str, fields: dict[str, Any]) -> Example:
    for name in ("context", "question"):
        require(
            isinstance(fields.get(name), str) and bool(fields[name].strip()),
            f"{place}: there is no text under {name!r}. The fields are: {', '.join(fields)}.",
        )
    context, question = (_line(fields[name]) for name in ("context", "question"))
    given = fields.get("answers", fields.get("answer"))
    if isinstance(given, str) and NESTED.match(given):
        try:
            given = ast.literal_eval(given.strip())
        except (ValueError, SyntaxError):
            raise InputError(
                f"{place}: cannot read the answers {given[:60]}. Save the file as JSONL."
            ) from None
    answers = tuple(_answers(given, place))
    return Example(context, question, answers, _digest(_line(fields.get("title") or context)))


def _answers(value: Any, place: str) -> Iterator[str]:
    """SQuAD has a list of objects with a `text`, and its copy on the hub an object with a list."""
    if isinstance(value, list):
        for item in value:
            yield from _answers(item, place)
    elif isinstance(value, dict):
        if "text" not in (fields := lower_keys(value)):
            raise InputError(f"{place}: an answer must be text, or an object with a `text`.")
        yield from _answers(fields["text"], place)
    elif value is not None and (answer := _line(value)):
        yield answer


def _line(value: Any) -> str:
    return " ".join(str(value).split()).encode(errors="replace").decode()  # no lone surrogates


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
