"""Choosing a token from logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_optim.errors import require, require_positive


@dataclass(frozen=True)
class Sampling:
    """See `generate` for the arguments."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        require(self.temperature >= 0, f"temperature cannot be {self.temperature}.")
        require_positive(top_k=self.top_k, top_p=self.top_p)
        require((self.top_p or 1) <= 1, f"top_p must be at most 1, not {self.top_p}.")

    def draws(self, rows: int, steps: int, device: torch.device) -> Tensor | None:
        """A number in (0, 1] for each token, so that no row depends on when the others finish."""
        if not self.temperature:
            return None
        draws = torch.rand(rows, steps, generator=self.generator(), dtype=torch.float32)
        return (1 - draws).to(device)

    def generator(self, stream: int = 0) -> torch.Generator:
        generator = torch.Generator()
        if self.seed is None:
            generator.seed()
        else:  # a CPU's generator reads only the low 32 bits
            generator.manual_seed(self.seed ^ (stream * 0x9E3779B9))
        return generator

    def choose(self, logits: Tensor, draws: Tensor | None) -> Tensor:
        """`(rows, vocabulary)` and `(rows,)` to `(rows,)`."""
        if draws is None:
            return logits.max(-1).indices  # on a CPU, faster than argmax
        odds, candidates = self._filtered(logits)
        chosen = self.draw(odds, draws)
        return chosen if candidates is None else candidates.gather(1, chosen[:, None])[:, 0]

    def probabilities(self, logits: Tensor) -> Tensor:
        """With which `choose` samples each token."""
        odds, candidates = self._filtered(logits)
        odds = odds / odds.sum(-1, keepdim=True)
        return (
            odds
            if candidates is None
            else odds.new_zeros(logits.shape).scatter_(1, candidates, odds)
        )

    @staticmethod
    def draw(odds: Tensor, draws: Tensor) -> Tensor:
        cumulative = odds.cumsum(-1)
        mass = draws[:, None] * cumulative[:, -1:]
        return torch.searchsorted(cumulative, mass).clamp(max=odds.shape[1] - 1)[:, 0]

    def _filtered(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Odds that need not add up to 1, and their tokens if they are not all, in order."""
        logits, candidates = logits.float(), None
        if self.top_k or self.top_p:
            logits, candidates = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        odds = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_p:
            last = self.draw(odds, odds.new_full(odds.shape[:1], self.top_p))
            odds = odds * (torch.arange(odds.shape[1], device=odds.device) <= last[:, None])
        return odds, candidates
