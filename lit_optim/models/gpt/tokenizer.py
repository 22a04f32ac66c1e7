"""Byte-level BPE, with special tokens that no text can spell."""

import enum
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, trainers
from torch import Tensor

from lit_optim.errors import InputError, require

# Merges stay inside these pieces.
PIECES = "|".join(
    [
        r"'(?i:s|t|d|m|re|ve|ll)",  # a contraction's suffix
        r"[^\p{L}\p{N}\r\n]?\p{L}+",  # letters, after one optional space or symbol
        r"\p{N}\p{N}?",
        r" ?[^\p{L}\p{N}\s]+[\r\n]*",  # punctuation
        r"\s*[\r\n]",
        r"\s+(?!\S)",  # spaces, less the one that leads the next word
        r"\s+",
    ]
)
Special = enum.IntEnum(
    "Special",
    "BOS USER USER_END ASSISTANT ASSISTANT_END TOOL TOOL_END OUTPUT OUTPUT_END",
    start=0,
)
SMALLEST_VOCABULARY = 256 + len(Special)


class Tokenizer:
    """The special tokens are the model's last ids. The BPE does not know them.

    Args:
        definition: A `tokenizers` tokenizer as JSON.
        vocab_size: The model's. Ids between the BPE's last and the first special one are unused.
        chat: Whether `encode` makes a user's turn of the text.
    """

    def __init__(self, definition: str, vocab_size: int, chat: bool = False) -> None:
        self.definition, self.vocab_size, self.chat = definition, vocab_size, chat
        self.bpe = tokenizers.Tokenizer.from_str(definition)
        self.bpe.encode_special_tokens = True
        self.bpe.no_padding()
        self.bpe.no_truncation()
        needed = self.bpe.get_vocab_size() + len(Special)
        require(
            needed <= vocab_size,
            f"This tokenizer needs a vocab_size of {needed}, not {vocab_size}.",
        )
        require(
            isinstance(self.bpe.decoder, decoders.ByteLevel),
            "The tokenizer must be a byte-level BPE, such as GPT-2's, for bytes to be counted.",
        )

    def __reduce__(self) -> tuple[type, tuple[str, int, bool]]:
        return Tokenizer, (self.definition, self.vocab_size, self.chat)

    def special(self, token: Special) -> int:
        return self.vocab_size - len(Special) + token

    @functools.cached_property
    def token_bytes(self) -> Tensor:
        """For each id, the bytes that it stands for: 0 if it is special."""
        sizes = [0] * self.vocab_size
        for spelling, token in self.bpe.get_vocab().items():
            sizes[token] = len(spelling)  # one character stands for each byte
        for token, added in self.bpe.get_added_tokens_decoder().items():
            sizes[token] = 0 if added.special else len(added.content.encode())
        return torch.tensor(sizes)

    def plain(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self.bpe.encode_batch_fast(texts, add_special_tokens=False)]

    def conversation(self, turns: Sequence[list[int]]) -> tuple[list[int], list[bool]]:
        """The tokens of alternating turns, the user's first, and which of them are supervised."""
        tokens, supervised = [self.special(Special.BOS)], [False]
        for number, turn in enumerate(turns):
            replying = number % 2 == 1
            start = self.special(Special.ASSISTANT if replying else Special.USER)
            tokens += [start, *turn, start + 1]
            supervised += [False] + [replying] * (len(turn) + 1)
        return tokens, supervised

    def encode(self, text: str) -> list[int]:
        """A prompt."""
        (tokens,) = self.plain([text])
        if self.chat:
            return [*self.conversation([tokens])[0], self.special(Special.ASSISTANT)]
        return [self.special(Special.BOS), *tokens]

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are left out."""
        return self.bpe.decode(tokens)


def train(texts: Iterable[str], vocab_size: int) -> str:
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(Special),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    return bpe.to_str()


def load(name: str) -> str:
    """From a `tokenizer.json`, a folder that holds one, or a name on the Hugging Face hub."""
    path = Path(name).expanduser()
    try:
        if path.exists():
            file = path / "tokenizer.json" if path.is_dir() else path
            return tokenizers.Tokenizer.from_file(str(file)).to_str()
        return tokenizers.Tokenizer.from_pretrained(name).to_str()
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"Cannot load the tokenizer {name}: {error}") from error
