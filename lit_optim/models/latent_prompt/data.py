"""The latent-prompt model's DataModule."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from lit_optim.callbacks.base import say
from lit_optim.errors import require, require_positive
from lit_optim.models.latent_prompt import examples
from lit_optim.models.latent_prompt.batches import FIRST_TOKENS, Batch, Split
from lit_optim.models.latent_prompt.examples import Example
from lit_optim.models.latent_prompt.frozen import FrozenLM
from lit_optim.models.latent_prompt.states import cached_states
from lit_optim.models.latent_prompt.template import Template, Tokens
from lit_optim.training.datamodule import SeededData
from lit_optim.training.loading import EvalLoader, GroupedRows, TrainLoader, seeded_generator

HELD_OUT = ("val", "test")
BUCKETS = 10  # one for each held-out split
ANSWER_CLASSES = (4, 8)  # answers up to each of these many tokens are batched together


class QuestionData(SeededData):
    """Contexts, questions and answers, or a generated look-up task if there is no `train_path`.

    A held-out split that has no file of its own takes about a tenth of the training articles. An
    article's digest decides, so neither the seed nor the order of the rows matters.

    Args:
        batch_size: The most examples in a batch, on each device.
        train_path: SQuAD's JSON, or rows of `context`, `question`, `answers` and maybe `title`.
        val_path: Likewise. Its articles are not trained on.
        test_path: Likewise.
        predict_path: Questions to answer. By default, the test split.
        max_tokens: The most bytes, or tokens of the text encoder, in a padded training batch.
        eval_size: Validation and `test` use at most this many examples, always the same ones.
        num_workers: Processes that build training batches.
    """

    def __init__(
        self,
        batch_size: int = 16,
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        predict_path: str | None = None,
        max_tokens: int = 16_384,
        eval_size: int | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, max_tokens=max_tokens, eval_size=eval_size)
        require(num_workers >= 0, f"num_workers cannot be {num_workers}.")
        self.save_hyperparameters()
        self.adopt_hyperparameters()
        self._read: dict[str, list[Example]] = {}
        self._splits: dict[str, Split] = {}

    def setup(self, stage: str) -> None:
        self._splits = {}
        for split in ("train", "val") if stage == "fit" else ():
            self.examples(split)  # a bad file fails before any model is loaded

    def examples(self, split: str) -> list[Example]:
        if split != "train" and self.paths[split]:
            return self._source(split)
        if split == "predict":
            return self.examples("test")
        given = [name for name in HELD_OUT if self.paths[name]]
        elsewhere = {
            key for name in given for x in self._source(name) for key in (x.article, x.context)
        }
        taken = {bucket: name for bucket, name in enumerate(HELD_OUT) if name not in given}
        found = [
            example
            for example in self._source("train")
            if elsewhere.isdisjoint((example.article, example.context))
            and taken.get(example.article % BUCKETS, "train") == split
        ]
        require(
            bool(found),
            f"{self.paths['train']} has too few articles to leave any for the {split} split. "
            "Add some, or set val_path and test_path to files of other articles.",
        )
        return found

    def split(self, name: str) -> Split:
        if name not in self._splits:
            self._splits[name] = self._prepare(name)
        return self._splits[name]

    def train_dataloader(self) -> TrainLoader[Batch]:
        split = self.split("train")
        lengths = torch.tensor(list(map(len, split.texts)))
        answers = torch.tensor([len(tokens.answer) for tokens in split.tokens[0]])
        kinds = torch.bucketize(answers, torch.tensor(ANSWER_CLASSES))
        rows = GroupedRows(lengths, self.seed, self.batch_size, self.hparams["max_tokens"], kinds)
        epoch = math.ceil(rows.batches_per_lap() / self._owner.world_size)
        make_batch = functools.partial(_training_batch, split, rows)
        return self.train_loader(make_batch, epoch)

    def _eval_loader(self, split: str) -> EvalLoader[Batch]:
        rows = self.split(split)
        return EvalLoader(self._owner, rows.batch, len(rows.examples), self.batch_size)

    def _source(self, split: str) -> list[Example]:
        if split not in self._read:
            path = self.paths[split]
            found = examples.read(path) if path else examples.look_up_task()
            usable = [example for example in found if example.answers or split == "predict"]
            require(bool(usable), f"No question in {path} has `answers`.")
            if self.trainer:
                skipped = len(found) - len(usable)
                text = f"{path or 'No train_path, so a generated task'}: {len(usable):,} questions"
                say(
                    self.trainer,
                    text + (f"; skipped {skipped:,} with no answer." if skipped else "."),
                )
            self._read[split] = usable
        return self._read[split]

    def _prepare(self, name: str) -> Split:
        model, found = self._model, self.examples(name)
        if name in HELD_OUT:  # a fixed sample, in which neighbours are about equally long
            order = torch.randperm(len(found), generator=seeded_generator(0))
            sample = (found[n] for n in order[: self.hparams["eval_size"]].tolist())
            found = sorted(sample, key=lambda example: len(example.text()))
        tokens = [template.tokenize(found) for template in model.templates]
        split = Split(found, self._texts([example.text() for example in found]), tokens)
        if name == "train" and model.hparams["distillation_weight"]:
            split.teachers = list(
                map(self._teacher, model.language_models, model.templates, tokens)
            )
        return split

    def _texts(self, texts: list[str]) -> list[Tensor]:
        if (encoder := self._model.text_encoder) is None:
            limit = self._model.hparams["max_bytes"]
            return [torch.tensor(np.frombuffer(x.encode()[:limit], np.uint8)) for x in texts]
        rows = encoder.tokens(texts)
        counts = list(map(len, rows))
        return cached_states(self._owner, encoder, rows, counts, lambda x, _: encoder.states(x))

    def _teacher(self, model: FrozenLM, template: Template, tokens: list[Tokens]) -> list[Tensor]:
        first = [example.answer[:FIRST_TOKENS] for example in tokens]
        rows = [
            template.framed(template.full_text(example)) + answer[:-1]
            for example, answer in zip(tokens, first, strict=True)
        ]
        return cached_states(self._owner, model, rows, list(map(len, first)), model.final_states)


def _training_batch(split: Split, rows: GroupedRows, number: int, step: int) -> Batch:
    return split.batch(rows(number))
