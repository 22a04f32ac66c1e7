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
        generator = torch.Generator()
        generator.seed() if self.seed is None else generator.manual_seed(self.seed)
        return (1 - torch.rand(rows, steps, generator=generator, dtype=torch.float32)).to(device)

    def choose(self, logits: Tensor, draws: Tensor | None) -> Tensor:
        """`(rows, vocabulary)` and `(rows,)` to `(rows,)`."""
        if draws is None:
            return logits.max(-1).indices  # on a CPU, faster than argmax
        logits, candidates = logits.float(), None
        if self.top_k or self.top_p:
            logits, candidates = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        scaled = (logits - logits.amax(-1, keepdim=True)) / self.temperature
        cumulative = scaled.softmax(-1).cumsum(-1)

        def first_to_reach(mass: Tensor) -> Tensor:
            return torch.searchsorted(cumulative, mass).clamp(max=logits.shape[1] - 1)

        mass = cumulative[:, -1:]
        if self.top_p:
            mass = cumulative.gather(1, first_to_reach(self.top_p * mass))
        chosen = first_to_reach(draws[:, None] * mass)
        return (chosen if candidates is None else candidates.gather(1, chosen))[:, 0]
