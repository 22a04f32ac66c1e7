"""Samples, decoding speed and a check of the cache, at validation."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_optim.callbacks.base import log_text
from lit_optim.callbacks.decoding import DecodingCallback
from lit_optim.callbacks.decoding_task import DecodingTask, TaskMaker, find_model
from lit_optim.errors import require, require_positive
from lit_optim.generation.api import driver_for, prepare, steps_within_limit, stop_list
from lit_optim.generation.drivers import Driver
from lit_optim.generation.loop import decode
from lit_optim.generation.prompts import Prompts
from lit_optim.hardware.device import clock
from lit_optim.metrics.exact_match import through_stop
from lit_optim.training.batches import IGNORED_LABEL

# The error that rounding explains, as a share of the logits' standard deviation.
FLOAT32_ERROR, TF32_ERROR, HALF_ERROR = 0.002, 0.05, 0.5


class KVCacheEval(DecodingCallback):
    """Decodes a few prompts greedily, with the cache and without.

    Under `generation/`: `tokens_per_sec` over all rows, `first_token_ms`, `cache_speedup`,
    `cache_max_error` (the largest difference in a logit), and the text `samples`. A model with no
    cache gets no `cache_` keys. An error beyond rounding warns, and sets `cache_is_wrong`.

    Args:
        prompts: Strings or token lists. By default, from the first validation batch.
        task: As in `TrueARExactMatch`. With `prompts`, only its model and stop tokens are used.
        tokenizer: Anything with `encode` and `decode`. By default, the module's or the
            DataModule's `tokenizer`.
        max_new_tokens: All are decoded, so that the rates compare. Samples end at a stop token.
        max_samples: Prompts to take from the batch, on each rank.
        every_n_validations: Evaluate at the first validation, and then at this interval.
    """

    def __init__(
        self,
        prompts: list[str] | list[list[int]] | None = None,
        task: TaskMaker | None = None,
        tokenizer: Any = None,
        max_new_tokens: int = 32,
        max_samples: int = 4,
        every_n_validations: int = 1,
    ) -> None:
        super().__init__(task, tokenizer, max_samples, every_n_validations)
        require_positive(max_new_tokens=max_new_tokens)
        self.prompts = [prompts] if isinstance(prompts, str) else prompts
        self.max_new_tokens = max_new_tokens
        self.cache_is_wrong = False

    def evaluate(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        task = self._chosen_task(trainer, module)
        driver, device = driver_for(task.model), trainer.strategy.root_device

        def prepared() -> Prompts:
            return prepare(driver, task.prompts, task.mask, task.context)

        def timed(steps: int, use_cache: bool = True) -> tuple[Tensor, float]:
            start = clock(device)
            with self._precision(trainer):
                tokens = decode(driver, prepared(), steps, use_cache=use_cache).tokens
            return tokens, clock(device) - start

        prompts = prepared()
        steps = steps_within_limit(driver, prompts, None, self.max_new_tokens)
        timed(min(steps, 2))  # warm-up
        tokens, seconds = timed(steps)
        values = {"tokens_per_sec": tokens.numel() / seconds, "first_token_ms": 1e3 * timed(1)[1]}
        if driver.caches:
            values["cache_speedup"] = timed(steps, use_cache=False)[1] / seconds
            values["cache_max_error"] = self._check(trainer, driver, prompts, steps)

        stops = stop_list(driver, task.stop_tokens or None)
        shown = through_stop(tokens, torch.ones_like(tokens, dtype=torch.bool), stops)
        samples = [
            f"prompt:  {self._text(trainer, task.prompts[row][task.mask[row]])}\n"
            f"decoded: {self._text(trainer, tokens[row][shown[row]])}"
            for row in range(len(task))
        ]
        log_text(trainer, "generation/samples", "\n\n".join(samples))
        return {f"generation/{name}": value for name, value in values.items()}

    def _share(self, trainer: Trainer) -> int:
        return 0 if self.prompts and not self.task else self.max_samples

    def _chosen_task(self, trainer: Trainer, module: LightningModule) -> DecodingTask:
        task = next(self._tasks(trainer, module), None)
        if self.prompts:
            model = task.model if task else find_model(module, "KVCacheEval")
            rows = [self._encoded(trainer, prompt) for prompt in self.prompts]
            return DecodingTask(model, rows, stop_tokens=task.stop_tokens if task else None)
        require(task is not None, "KVCacheEval has no prompts: this rank saw no validation batch.")
        assert task is not None
        if self.task or getattr(getattr(task.model, "config", None), "is_encoder_decoder", False):
            return task
        tokens, real = task.prompts, task.mask
        if task.targets is not None:
            if real.sum(1).max() > 1:
                return task
            tokens = torch.cat([tokens, task.targets], 1)
            real = torch.cat([real, task.targets != IGNORED_LABEL], 1)
        # Plain text has no prompt, so its first half serves.
        half = real & (2 * real.cumsum(1) <= real.sum(1, keepdim=True) + 1)
        return replace(task, prompts=tokens, attention_mask=half)

    def _encoded(self, trainer: Trainer, prompt: str | list[int]) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        tokenizer = self._tokenizer(trainer)
        require(tokenizer is not None, "KVCacheEval: prompts given as text need a `tokenizer`.")
        encoded = tokenizer.encode(prompt)
        return getattr(encoded, "ids", encoded)

    def _check(self, trainer: Trainer, driver: Driver, prompts: Prompts, steps: int) -> float:
        """Without autocast, whose rounding would hide a small fault."""
        seen: list[Tensor] = []
        result = decode(driver, prompts, steps, watch=lambda _, logits: seen.append(logits.clone()))
        expected = driver.parallel_logits(prompts, result.tokens[:, :-1], steps)
        possible = expected > torch.finfo(expected.dtype).min / 2
        errors = (torch.stack(seen, 1).float() - expected.float()).abs().where(possible, 0)
        exact = FLOAT32_ERROR if torch.get_float32_matmul_precision() == "highest" else TF32_ERROR
        halves = any(
            x.element_size() < 4 for x in (expected, *trainer.lightning_module.parameters())
        )
        allowed = (HALF_ERROR if halves else exact) * expected[possible].float().std()
        wrong_steps = (~(errors.amax((0, 2)) <= allowed)).nonzero().flatten().tolist()
        self.cache_is_wrong = bool(wrong_steps and possible.any())
        if self.cache_is_wrong and trainer.is_global_zero:
            warnings.warn(
                f"KVCacheEval: the cache is wrong. From new token {wrong_steps[0] + 1} on, logits "
                f"differ from uncached ones by up to {errors.max():.3g}, where rounding explains "
                f"{allowed:.3g}. Check the positions that cached steps use, and the causal mask.",
                stacklevel=1,
            )
        return errors.max().item()
