"""Exact match under real decoding, beside exact match under teacher forcing."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_optim.callbacks.base import log_text, tensorboards
from lit_optim.callbacks.decoding import DecodingCallback
from lit_optim.callbacks.decoding_task import DecodingTask, TaskMaker, joined
from lit_optim.errors import require, require_positive
from lit_optim.generation.api import driver_for, generate, prepare, stop_list
from lit_optim.generation.matching import Match, match
from lit_optim.metrics.exact_match import through_stop
from lit_optim.training.batches import IGNORED_LABEL
from lit_optim.training.ranks import gather

LEAKING_SHARE = 0.02  # of the rows, on which the two passes clearly disagree


class TrueARExactMatch(DecodingCallback):
    """Decodes validation rows greedily, from the prompt alone, and counts the exact answers.

    Logs the shares `val/ar_exact_match` and `val/tf_exact_match`, and some misses as the text
    `val/ar_misses`. A causal model gets the same two scores. If not, it warns and sets `leaks`.

    Args:
        task: From the LightningModule and a batch to a `DecodingTask`. Not needed for one model
            from `transformers` with `input_ids`, `attention_mask` and `labels`.
        tokenizer: Anything with `decode`. By default, the module's or the DataModule's `tokenizer`.
        max_samples: Rows in all, over all ranks.
        every_n_validations: Evaluate at the first validation, and then at this interval.
        show_misses: How many wrong answers to decode to their end, for TensorBoard.
        batch_tokens: Rows are decoded together up to this many tokens, which bounds the cache.
    """

    def __init__(
        self,
        task: TaskMaker | None = None,
        tokenizer: Any = None,
        max_samples: int = 2000,
        every_n_validations: int = 1,
        show_misses: int = 4,
        batch_tokens: int = 16_384,
    ) -> None:
        super().__init__(task, tokenizer, max_samples, every_n_validations)
        require_positive(batch_tokens=batch_tokens)
        self.show_misses = show_misses
        self.batch_tokens = batch_tokens
        self.leaks = False

    def evaluate(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        tasks = list(self._tasks(trainer, module))
        require(
            all(task.targets is not None for task in tasks),
            "TrueARExactMatch needs `labels` in the batch, or `targets` in the DecodingTask.",
        )
        room = self.show_misses if any(tensorboards(trainer)) else 0
        totals = torch.zeros(4, dtype=torch.long)
        misses: list[str] = []
        with self._precision(trainer):
            for task in (part for whole in joined(tasks) for part in self._batched(whole)):
                result = self._match(task, rows_at_once=max(map(len, tasks)))
                totals += torch.tensor([len(task), *(int(flags.sum()) for flags in result)])
                if len(wrong := (~result.decoded).nonzero()[: max(0, room - len(misses)), 0]):
                    misses += self._describe(trainer, task[wrong])
        rows, decoded, forced, disagreeing = sum(gather(trainer, totals)).tolist()  # type: ignore[union-attr]
        require(rows > 0, "TrueARExactMatch found no validation row with an answer.")
        if misses:
            log_text(trainer, "val/ar_misses", "\n\n".join(misses))
        self.leaks = disagreeing > LEAKING_SHARE * rows
        if self.leaks and trainer.is_global_zero:
            warnings.warn(
                f"TrueARExactMatch: the model leaks. Exact match is {forced / rows:.1%} under "
                f"teacher forcing and {decoded / rows:.1%} when it decodes, and on {disagreeing} "
                f"of {rows} rows the two choose differently after the same tokens. Check the "
                "causal mask. If that is right, KVCacheEval will show a fault in the cache.",
                stacklevel=1,
            )
        return {"val/ar_exact_match": decoded / rows, "val/tf_exact_match": forced / rows}

    def _batched(self, task: DecodingTask) -> Iterator[DecodingTask]:
        """Rows of like length together, and none without an answer."""
        prompt, answer = task.mask.sum(1).cpu(), _answer_lengths(task).cpu()
        order = (prompt * (answer.max() + 1) + answer).argsort(stable=True)
        order = order[answer[order] > 0]
        while len(order):
            widths = prompt[order] + answer[order].cummax(0).values
            count = max(
                1, int((widths * torch.arange(1, len(order) + 1) <= self.batch_tokens).sum())
            )
            yield task[order[:count]]
            order = order[count:]

    def _match(self, task: DecodingTask, rows_at_once: int) -> Match:
        assert task.targets is not None
        driver = driver_for(task.model)
        prompts = prepare(driver, task.prompts, task.mask, task.context)
        targets, lengths = (
            x.to(prompts.pads.device) for x in (task.targets, _answer_lengths(task))
        )
        return match(driver, prompts, targets.long(), lengths, rows_at_once)

    def _describe(self, trainer: Trainer, task: DecodingTask) -> list[str]:
        assert task.targets is not None
        texts = []
        for row, length in enumerate(_answer_lengths(task).tolist()):
            one = task[row : row + 1]
            written = generate(
                one.model,
                one.prompts,
                one.mask,
                context=one.context,
                max_new_tokens=length,
                stop_tokens=one.stop_tokens,
            )
            parts = (one.prompts[one.mask], task.targets[row, :length], written[0])
            prompt, wanted, got = (self._text(trainer, part) for part in parts)
            texts.append(f"prompt:  {prompt}\ntarget:  {wanted}\ndecoded: {got}")
        return texts


def _answer_lengths(task: DecodingTask) -> Tensor:
    assert task.targets is not None
    unbroken = (task.targets == IGNORED_LABEL).cumsum(1) == 0
    stops = stop_list(driver_for(task.model), task.stop_tokens)
    return through_stop(task.targets, unbroken, stops).sum(1)
