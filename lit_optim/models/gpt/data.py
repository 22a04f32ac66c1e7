"""The DataModules: running text for pretraining, and conversations for fine-tuning."""

import functools
import math
import os
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lit_optim.callbacks.base import say
from lit_optim.errors import require, require_positive
from lit_optim.models.gpt import corpus, store
from lit_optim.models.gpt.batches import Batch, Packed, Windows, conversation_spans
from lit_optim.models.gpt.tokenizer import Special, Tokenizer
from lit_optim.training import checkpoints
from lit_optim.training.datamodule import ModelData
from lit_optim.training.loading import EvalLoader, TrainLoader
from lit_optim.training.records import files_at

MAX_HELD_OUT_TOKENS = 2**21
ROW_MULTIPLE = 64


class _Data(ModelData):
    """Loaders are made after a checkpoint has been restored, so they use its tokenizer."""

    def __init__(self, batch_size: int, val_fraction: float, **paths: str | None) -> None:
        super().__init__()
        require_positive(batch_size=batch_size)
        require(0 < val_fraction < 1, f"val_fraction must be between 0 and 1, not {val_fraction}.")
        self.batch_size, self.val_fraction, self.paths = batch_size, val_fraction, paths
        self._sets: dict[str, Any] = {}
        self._step_rows = 0

    def setup(self, stage: str) -> None:
        self._sets = {}
        self._resumed = {"step": 0, "rows": 0, "step_rows": 0}

    def state_dict(self) -> dict[str, int]:
        step, start = self._owner.global_step, self._resumed
        rows = start["rows"] + (step - start["step"]) * self._step_rows
        return {"step": step, "rows": rows, "step_rows": self._step_rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict

    def val_dataloader(self) -> EvalLoader[Batch]:
        return self._eval_loader("val")

    def test_dataloader(self) -> EvalLoader[Batch]:
        require(bool(self.paths["test"]), "There is nothing to test on. Set test_path.")
        return self._eval_loader("test")

    def _texts(self) -> Iterator[str]:
        raise NotImplementedError

    def _key(self, split: str) -> list[Any]:
        raise NotImplementedError

    def _read(self, split: str, tokenizer: Tokenizer) -> dict[str, Any]:
        """The rows of `split`. From the training files, also those that are held out."""
        raise NotImplementedError

    def _rows(self, split: str) -> Any:
        if split not in self._sets:
            if (tokenizer := self._model.load_tokenizer()) is None:
                size = self._model.network.shape.vocab_size
                tokenizer = store.trained_tokenizer(self._texts(), size, self._key("train"))
                self._model.tokenizer = tokenizer
            self._sets |= self._read(split if self.paths[split] else "train", tokenizer)
        return self._sets[split]

    def _eval_loader(self, split: str) -> EvalLoader[Batch]:
        rows = self._rows(split)
        return EvalLoader(self._owner, rows.in_order, len(rows), self.batch_size)

    def _fingerprint(self, split: str) -> str:
        return store.fingerprint(self._files(split))

    def _files(self, split: str) -> list[Path]:
        return files_at(path) if (path := self.paths[split]) else []

    def _check_length(self, length: int) -> None:
        context = self._model.network.shape.context
        require(length <= context, f"length is {length}, and the model's context only {context}.")


class TextData(_Data):
    """Documents in a row, cut into windows.

    Args:
        train_path: A text, JSONL, Parquet, CSV or TSV file, or a folder of them. By default, the
            language reference that comes with Python.
        val_path: By default, the end of the training text is held out.
        test_path: For `test`.
        batch_size: Rows in a batch.
        length: Tokens in a row. By default, the model's context.
        text_column: The field that holds a record's text.
        val_fraction: The share to hold out, up to 2 million tokens.
        seed: Of the rows' order.
    """

    def __init__(
        self,
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        batch_size: int = 16,
        length: int | None = None,
        text_column: str = "text",
        val_fraction: float = 0.05,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, val_fraction, train=train_path, val=val_path, test=test_path)
        require_positive(length=length)
        self.save_hyperparameters()
        self.hparams.update(checkpoints.plain(self.hparams))
        self.length, self.text_column, self.seed = length, text_column, seed

    def train_dataloader(self) -> TrainLoader[Batch]:
        trainer, rows = self._owner, self._rows("train")
        size, start = self.batch_size, self._resumed
        step_batches = trainer.accumulate_grad_batches * trainer.world_size
        self._step_rows = size * step_batches

        def make_batch(number: int, step: int) -> Batch:
            batches = (step - start["step"]) * step_batches + number % step_batches
            return rows.shuffled(self.seed, start["rows"] + batches * size, size)

        steps = math.ceil(len(rows) / self._step_rows)
        return TrainLoader(trainer, make_batch, steps * trainer.accumulate_grad_batches)

    def _pieces(self, split: str) -> Iterator[tuple[bool, str]]:
        if self.paths[split]:
            return corpus.documents(self._files(split), self.text_column)
        return ((True, text) for text in pydoc_data.topics.topics.values())

    def _texts(self) -> Iterator[str]:
        return (text for _, text in self._pieces("train"))

    def _key(self, split: str) -> list[Any]:
        if not self.paths[split]:
            return [store.fingerprint([Path(os.fspath(pydoc_data.topics.__file__))])]
        return [self._fingerprint(split), self.text_column]

    def _read(self, split: str, tokenizer: Tokenizer) -> dict[str, Windows]:
        self._check_length(length := self.length or self._model.network.shape.context)
        tokens = store.document_tokens(self._pieces(split), tokenizer, self._key(split))
        total = end = len(tokens.array)
        sets = {}
        if split == "train" and not self.paths["val"]:
            end -= max(2, min(MAX_HELD_OUT_TOKENS, round(self.val_fraction * total)))
            sets["val"] = Windows(tokens, end, total, length)
        require(end > 1, f"{self.paths[split]} holds too little text: {total} tokens.")
        say(self._owner, f"{self.paths[split] or 'The Python reference'}: {total:,} tokens.")
        return sets | {split: Windows(tokens, 0, end, length)}


class ChatData(_Data):
    """Conversations, packed into rows of one length. Only the assistant's turns are learned.

    Args:
        train_path: A JSONL, Parquet, CSV or TSV file, or a folder of them. Each record has
            `messages`, or a prompt and an answer.
        val_path: By default, conversations from all over the training files are held out.
        test_path: For `test`.
        batch_size: Packed rows in a batch.
        length: Tokens in a row. Longer conversations are counted and left out. By default, as many
            as the longest needs, up to the model's context.
        prompt_column: By default, `prompt` or `question`.
        answer_column: By default, `answer`, `completion` or `response`.
        val_fraction: The share to hold out, up to 2 million tokens.
        seed: Of the rows' order.
    """

    def __init__(
        self,
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        batch_size: int = 8,
        length: int | None = None,
        prompt_column: str | None = None,
        answer_column: str | None = None,
        val_fraction: float = 0.05,
        seed: int = 0,
    ) -> None:
        super().__init__(batch_size, val_fraction, train=train_path, val=val_path, test=test_path)
        require_positive(length=length)
        require(any(self.paths.values()), "Name the conversations with --data.train_path.")
        self.save_hyperparameters()
        self.hparams.update(checkpoints.plain(self.hparams))
        self.length, self.columns, self.seed = length, (prompt_column, answer_column), seed

    def train_dataloader(self) -> TrainLoader[Batch]:
        trainer, rows = self._owner, self._rows("train")
        self._model.tokenizer.chat = True
        step_batches = trainer.accumulate_grad_batches * trainer.world_size
        self._step_rows, before = self.batch_size * step_batches, self._resumed["step_rows"]
        require(
            before in (0, self._step_rows),
            f"The run had {before} rows in a step, over all ranks, and would now have "
            f"{self._step_rows}. Set batch_size and accumulate_grad_batches to keep {before}.",
        )
        steps = rows.steps(self._step_rows)
        make_batch = functools.partial(rows.shuffled, self.seed, self.batch_size, step_batches)
        return TrainLoader(trainer, make_batch, steps * trainer.accumulate_grad_batches)

    def _chats(self, split: str) -> Iterator[list[str]]:
        require(bool(self.paths[split]), f"Name the conversations with --data.{split}_path.")
        return corpus.conversations(self._files(split), *self.columns)

    def _texts(self) -> Iterator[str]:
        return (turn for turns in self._chats("train") for turn in turns)

    def _key(self, split: str) -> list[Any]:
        return [self._fingerprint(split), *self.columns]

    def _read(self, split: str, tokenizer: Tokenizer) -> dict[str, Packed]:
        self._check_length(most := self.length or self._model.network.shape.context)
        tokens = store.conversation_tokens(self._chats(split), tokenizer, self._key(split))
        every = conversation_spans(tokens, tokenizer.special(Special.BOS))
        spans, path = every[every[:, 1] <= most], self.paths[split]
        message = f"{path}: {len(spans):,} conversations."
        if overlong := len(every) - len(spans):
            message += f" {overlong:,} more are over {most:,} tokens long, and are left out."
        say(self._owner, message)
        holds_out = split == "train" and not self.paths["val"]
        require(len(spans) > holds_out, f"{message} That is too few.")
        longest = math.ceil(spans[:, 1].max() / ROW_MULTIPLE) * ROW_MULTIPLE
        length = self.length or min(most, longest)
        if not holds_out:
            return {split: Packed(tokens, spans, length)}
        share = min(self.val_fraction, MAX_HELD_OUT_TOKENS / spans[:, 1].sum())
        held = np.linspace(len(spans) - 1, 0, max(1, int(share * len(spans))), False, dtype=int)
        parts = {"train": np.delete(spans, held, 0), "val": spans[held]}
        return {name: Packed(tokens, part, length) for name, part in parts.items()}
