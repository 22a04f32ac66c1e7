"""How the loop calls a model: with a cache, or on the whole sequence each time."""

import contextlib
from collections.abc import Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.errors import require
from lit_optim.generation.cache import KVCache
from lit_optim.generation.prompts import Prompts, lined_up


class Decoder(Protocol):
    """A model that can use the cache.

    It may also have `context_limit` (its number of positions), `stop_tokens`, and `replayable`
    (True promises that `next_logits` does the same work on each call, as a CUDA graph needs).
    With `has_own_threads`, torch keeps to one thread and leaves the cores to another runtime.
    To check a draft's guesses it needs `last_logits`: as `next_logits`, but after each new token.
    That promises a causal model, so the tokens that all prompts start with are then read only once.
    """

    def __call__(self, tokens: Tensor, **context: Tensor) -> Tensor:
        """Logits `(rows, length, vocabulary)` with no cache, as in training."""

    def next_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        """Logits `(rows, vocabulary)` for what follows the new `tokens`."""


class Driver:
    """For a `Decoder`, and for a plain function, which is one without `next_logits`."""

    def __init__(self, model: Any) -> None:
        require(callable(model), f"A {type(model).__name__} is neither a model nor a function.")
        self.model = model
        self.caches = hasattr(model, "next_logits")
        self.causal = True
        self.checks_guesses = hasattr(model, "last_logits")
        self.shares_prefixes = self.checks_guesses  # it can read a prompt in two parts
        self.limit: int | None = getattr(model, "context_limit", None)
        self.stop_tokens: list[int] = list(getattr(model, "stop_tokens", []))
        self.pad_token: int | None = None
        self.compilable = True
        self.replayable: bool = getattr(model, "replayable", False)

    def prepare(self, tokens: Tensor, mask: Tensor, context: Mapping[str, Tensor]) -> Prompts:
        return lined_up(tokens, mask, context)

    def decoding(self) -> contextlib.AbstractContextManager[Any]:
        """All calls of one decoding are made inside it."""
        return contextlib.nullcontext()

    def begin(self, cache: KVCache) -> None:
        """Called with each new cache."""

    def next_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self.model.next_logits(tokens, cache)

    def last_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self.model.last_logits(tokens, cache)

    def parallel_logits(self, prompts: Prompts, answers: Tensor, count: int) -> Tensor:
        """In one pass with no cache, the logits after each of the last `count` tokens."""
        require(
            not prompts.tokens.is_floating_point(),
            "Prompts given as embeddings need a model with a cache, or one from `transformers`.",
        )
        tokens = torch.cat([prompts.tokens, answers], 1)
        length = tokens.shape[1]
        columns = torch.arange(length, device=tokens.device) + prompts.pads[:, None]
        if prompts.ragged:  # the model takes no mask, so the padding goes behind
            tokens = tokens.gather(1, columns % length).masked_fill(columns >= length, 0)
        output = self.model(tokens[:, : self.limit], **prompts.context)
        logits = getattr(output, "logits", output)
        if isinstance(logits, Tensor) and logits.ndim == 2 and count == 1 and not prompts.ragged:
            return logits[:, None]
        require(
            isinstance(logits, Tensor) and logits.shape[:-1] == tokens[:, : self.limit].shape,
            f"For tokens {tuple(tokens.shape)}, the model must return logits (rows, length, "
            f"vocabulary), not {getattr(logits, 'shape', type(logits).__name__)}.",
        )
        wanted = (columns - 2 * prompts.pads[:, None])[:, -count:].clamp(max=logits.shape[1] - 1)
        return logits[torch.arange(len(tokens), device=tokens.device)[:, None], wanted]

    def forced_logits(self, prompts: Prompts, answers: Tensor) -> Tensor:
        """Under teacher forcing, the logits that predict each token of `answers`."""
        return self.parallel_logits(prompts, answers[:, :-1], answers.shape[1])


class Uncached:
    """Stands in for a driver's `next_logits`. The cache only keeps track of the rows."""

    def __init__(self, driver: Driver, prompts: Prompts) -> None:
        self.driver, self.prompts = driver, prompts

    def __call__(self, tokens: Tensor, cache: KVCache) -> Tensor:
        written = cache.length - self.prompts.tokens.shape[1]
        blank = cache.pads.new_zeros(len(tokens), 0)
        prompts, answers = cache.once(self, lambda: (tokens, F.pad(blank, (0, cache.capacity))))
        if written:
            answers[:, written - 1] = tokens[:, 0]
        left = Prompts(prompts, cache.pads, cache.ragged, cache.context)
        return self.driver.parallel_logits(left, answers[:, :written], 1)[:, 0]
