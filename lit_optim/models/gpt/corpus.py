"""From files to documents and conversations."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lit_optim.errors import InputError, require
from lit_optim.training.records import has_records, lower_keys, records, text_pieces

PROMPT_COLUMNS, ANSWER_COLUMNS = ("prompt", "question"), ("answer", "completion", "response")


def documents(files: Sequence[Path], column: str) -> Iterator[tuple[bool, str]]:
    """Pieces of text, each with whether it begins a document. A text file is one document."""
    for file in files:
        if not has_records(file):
            yield from ((not number, piece) for number, piece in enumerate(text_pieces(file)))
            continue
        for place, fields in records(file, [column.lower()]):
            name = _column(place, fields, [column.lower()], "text_column")
            if fields[name] is not None and (text := _text(place, name, fields[name])):
                yield True, text


def conversations(
    files: Sequence[Path], prompt_column: str | None, answer_column: str | None
) -> Iterator[list[str]]:
    """Alternating turns, the user's first."""
    prompts = [prompt_column.lower()] if prompt_column else PROMPT_COLUMNS
    answers = [answer_column.lower()] if answer_column else ANSWER_COLUMNS
    for file in files:
        for place, fields in records(file, ["messages", "system", *prompts, *answers]):
            messages = None if prompt_column or answer_column else fields.get("messages")
            if messages is None:
                messages = [
                    {"role": "system", "content": fields.get("system") or ""},
                    *(
                        {"role": role, "content": fields[_column(place, fields, names, option)]}
                        for role, names, option in (
                            ("user", prompts, "prompt_column"),
                            ("assistant", answers, "answer_column"),
                        )
                    ),
                ]
            yield _turns(place, messages)


def _turns(place: str, messages: Any) -> list[str]:
    require(
        isinstance(messages, list) and all(isinstance(message, dict) for message in messages),
        f"{place}: `messages` must be a list of objects, each with a role and a content.",
    )
    system, turns = "", []  # type: ignore[var-annotated]
    for number, message in enumerate(map(lower_keys, messages), 1):
        role = str(message.get("role")).strip().lower()
        require(not message.get("tool_calls"), f"{place}: tool calls are not supported.")
        content = _text(place, f"the {role}'s content", message.get("content"))
        if role == "system" and number == 1:
            system = content and f"{content}\n\n"
            continue
        expected = ("user", "assistant")[len(turns) % 2]
        require(
            role == expected, f"{place}: message {number} must be the {expected}'s, not {role}'s."
        )
        require(bool(content.strip()), f"{place}: the {role}'s message is empty.")
        turns.append(content if turns else system + content)
    require(len(turns) > 1, f"{place}: the conversation has no reply to learn from.")
    return turns[: len(turns) // 2 * 2]


def _column(place: str, fields: dict[str, Any], names: Sequence[str], option: str) -> str:
    found = [name for name in names if name in fields]
    require(
        len(found) == 1,
        f"{place}: expected one field named {' or '.join(names)}, among {list(fields)}. "
        f"Name it with {option}.",
    )
    return found[0]


def _text(place: str, name: str, value: Any) -> str:
    require(
        isinstance(value, str | int | float),
        f"{place}: {name} must be text, not {type(value).__name__}.",
    )
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise InputError(f"{place}: {name} holds half of a surrogate pair.") from None
