"""Speculative decoding (Leviathan, Kalman and Matias, 2023; Chen et al., 2023).

A small model guesses a few tokens, and one pass of the target gives its logits after each. The
loop then gets those logits without another pass, for as long as it chooses what was guessed.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_optim.errors import require, require_positive
from lit_optim.generation.drivers import Driver
from lit_optim.generation.prompts import Prompts
from lit_optim.generation.sampling import Sampling
from lit_optim.generation.stepping import Stepper


@dataclass
class Draft:
    """A model with the target's vocabulary, and how well it has guessed so far.

    Args:
        model: One from `transformers`, or a `Decoder`.
        tokens: Guesses for each pass of the target.
    """

    model: Any
    tokens: int = 4
    checked: int = field(default=0, init=False)
    accepted: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        require_positive(tokens=self.tokens)

    @property
    def acceptance(self) -> float:
        """The share of checked guesses that were accepted. Those after a miss are not checked."""
        return self.accepted / max(1, self.checked)


class _Guess(NamedTuple):
    tokens: Tensor  # (rows,)
    odds: Tensor  # the draft's probabilities, if it sampled
    logits: Tensor  # the target's, after these tokens


class Speculator(Stepper):
    """Rows move together, so a block of guesses ends at the first miss in any row."""

    def __init__(
        self,
        target: Driver,
        guesser: Driver,
        draft: Draft,
        prompts: Prompts,
        steps: int,
        sampling: Sampling,
    ) -> None:
        require(
            all(x.caches and x.causal for x in (target, guesser))
            and target.checks_guesses
            and not prompts.tokens.is_floating_point(),
            "A draft needs token ids, and two causal models that use the cache. If the target is "
            "your own, it also needs `last_logits`.",
        )
        super().__init__(target, prompts, steps, use_cache=True, compile=False)
        self.guesser = Stepper(guesser, prompts, steps, use_cache=True, compile=False)
        self.draft, self.sampling = draft, sampling
        self._generator = sampling.generator(stream=1)
        self._guesses: deque[_Guess] = deque()
        self._unseen: list[Tensor] = []  # by the draft

    def prefill(self, prompts: Prompts, copies: int = 1) -> Tensor:
        ours, theirs = super().prefill(prompts, copies), self.guesser.prefill(prompts, copies)
        require(
            ours.shape == theirs.shape,
            f"The draft's vocabulary has {theirs.shape[1]} tokens, not {ours.shape[1]}.",
        )
        return ours

    def choose(self, sampling: Sampling, logits: Tensor, draws: Tensor | None) -> Tensor:
        """A guess is kept with probability p / q. Else the token comes from where p exceeds q."""
        if draws is None or not self._guesses:
            return sampling.choose(logits, draws)
        guess, odds = self._guesses[0], sampling.probabilities(logits)
        p, q = (x.gather(1, guess.tokens[:, None])[:, 0] for x in (odds, guess.odds))
        rest = (odds - guess.odds).clamp(min=0) + 1e-20 * odds  # never all zero
        return guess.tokens.where(self._draws(p) * q <= p, sampling.draw(rest, draws))

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._guesses:
            guess = self._guesses.popleft()
            hits = int((tokens == guess.tokens).sum())
            self.draft.checked += len(tokens)
            self.draft.accepted += hits
            if hits == len(tokens):
                self._unseen = [] if self._guesses else [tokens]
                return guess.logits
            self.cache.length -= len(self._guesses) + 1
            self.guesser.cache.length = self.cache.length
            self._guesses.clear()

        block, odds, fed = [tokens], [], [*self._unseen, tokens]
        for _ in range(min(self.draft.tokens, self.cache.capacity - self.cache.length - 2)):
            logits = self.guesser.feed(torch.stack(fed, 1))
            if self.sampling.temperature:
                odds.append(self.sampling.probabilities(logits))
                fed = [self.sampling.draw(odds[-1], self._draws(tokens))]
            else:
                odds.append(logits[:, :0])
                fed = [self.sampling.choose(logits, None)]
            block += fed
        self._unseen = []
        self.cache.advance(len(block))
        self.cache.locate(len(block))
        first, *later = self._driver.last_logits(torch.stack(block, 1), self.cache).unbind(1)
        self._guesses.extend(map(_Guess, block[1:], odds, later))
        return first

    def shrink(self, live: Tensor, count: int) -> Tensor | None:
        if (order := super().shrink(live, count)) is not None:
            self.guesser.shrink(live, count)
            self._guesses = deque(_Guess(*(x[order] for x in guess)) for guess in self._guesses)
            self._unseen = [tokens[order] for tokens in self._unseen]
        return order

    def _draws(self, like: Tensor) -> Tensor:
        return (1 - torch.rand(len(like), generator=self._generator)).to(like.device)
