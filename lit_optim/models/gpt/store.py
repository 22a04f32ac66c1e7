"""Tokenizers and tokens, made once and kept in the user's cache folder under their content."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lit_optim.errors import require
from lit_optim.models.gpt import tokenizer
from lit_optim.models.gpt.tokenizer import Special, Tokenizer
from lit_optim.training.cache import cached_file

LAYOUT = 1  # part of every key; it changes with what the files hold
TOKENIZER_CHARACTERS = 10**8  # a tokenizer learns from the start of a larger corpus
BATCH_CHARACTERS = 2**20


class Tokens:
    """A memory-mapped array. A loader's worker gets its name, and maps it anew."""

    def __init__(self, file: Path, dtype: type) -> None:
        self.file, self.dtype = file, dtype
        self.array = np.memmap(file, dtype, "r")

    def __reduce__(self) -> tuple[type, tuple[Path, type]]:
        return Tokens, (self.file, self.dtype)


def fingerprint(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        status = file.stat()
        digest.update(_digest(file.resolve(), status.st_size, status.st_ctime_ns))
        digest.update(file.suffix.lower().encode())
    return digest.hexdigest()


@functools.cache
def _digest(file: Path, *version: int) -> bytes:
    """A batch size search asks for each of its trials."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def trained_tokenizer(texts: Iterable[str], vocab_size: int, key: Any) -> Tokenizer:
    def first_texts() -> Iterator[str]:
        for text, total in _running_sizes(texts, len):
            yield text
            if total >= TOKENIZER_CHARACTERS:
                return

    def write(file: BinaryIO) -> None:
        file.write(tokenizer.train(first_texts(), vocab_size).encode())

    return Tokenizer(_cached(write, "tokenizer", key, vocab_size).read_text("utf-8"), vocab_size)


def document_tokens(pieces: Iterable[tuple[bool, str]], bpe: Tokenizer, key: Any) -> Tokens:
    """All documents in a row, each after a BOS."""
    dtype = np.uint16 if bpe.vocab_size <= 2**16 else np.int32
    bos = [bpe.special(Special.BOS)]

    def write(file: BinaryIO) -> None:
        for batch in _batches(pieces, lambda piece: len(piece[1])):
            begins, texts = zip(*batch, strict=True)
            for begin, tokens in zip(begins, bpe.plain(texts), strict=True):
                file.write(np.array(bos * begin + tokens, dtype).tobytes())
        require(file.tell() > 0, "The files hold no text.")

    return Tokens(_cached(write, "documents", key, bpe.definition, bpe.vocab_size), dtype)


def conversation_tokens(chats: Iterable[list[str]], bpe: Tokenizer, key: Any) -> Tokens:
    """All conversations in a row. A supervised token is stored as its complement, `~token`."""

    def write(file: BinaryIO) -> None:
        for batch in _batches(chats, lambda turns: sum(map(len, turns))):
            encoded = iter(bpe.plain([turn for turns in batch for turn in turns]))
            for turns in batch:
                tokens, supervised = bpe.conversation([next(encoded) for _ in turns])
                array = np.array(tokens, np.int32)
                file.write(np.where(supervised, ~array, array).tobytes())
        require(file.tell() > 0, "The files hold no conversation.")

    return Tokens(_cached(write, "conversations", key, bpe.definition, bpe.vocab_size), np.int32)


def _cached(write: Callable[[BinaryIO], None], kind: str, *key: Any) -> Path:
    digest = hashlib.sha256(json.dumps([LAYOUT, *key]).encode()).hexdigest()
    return cached_file(f"gpt/{kind}-{digest[:32]}", write)


def _running_sizes(items: Iterable[Any], size: Callable[[Any], int]) -> Iterator[tuple[Any, int]]:
    total = 0
    for item in items:
        yield item, (total := total + size(item))


def _batches(items: Iterable[Any], size: Callable[[Any], int]) -> Iterator[list[Any]]:
    sized = _running_sizes(items, size)
    for _, group in itertools.groupby(sized, lambda pair: pair[1] // BATCH_CHARACTERS):
        yield [item for item, _ in group]
