"""Cross-entropy through the output head, a chunk of tokens at a time.

Each chunk's gradient is taken at once, so the logits are neither kept nor computed twice.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_optim.hardware.device import autocast_dtype, is_cpu
from lit_optim.models.gpt.network import Transformer
from lit_optim.nn.distillation import distillation_loss

CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS = 2**22, 2**28
SMALLEST_CHUNK = 128  # tokens; with fewer, reading the head outweighs multiplying by it


class HeadLoss(nn.Module):
    """Each token's nats, 0 if its target is negative, and their sum, which alone has a gradient."""

    def __init__(self, cap: float | None) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """`(tokens, width)`, `(vocabulary, width)` and `(tokens,)`."""
        return _Chunked.apply(self, torch.is_grad_enabled(), hidden, head, targets)

    def score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The nats of a chunk, and their gradient in its logits. Compiled, it is a single pass."""
        counted, column = (targets >= 0)[:, None], targets.clamp(min=0)[:, None]
        scores = logits.float()
        if self.cap is None:
            scores, slope = scores - scores.amax(-1, keepdim=True), 1.0
        else:  # tanh by way of the sigmoid, which a CPU computes several times as fast
            share = (scores * (2 / self.cap)).sigmoid_()
            scores = (share * (2 * self.cap)).sub_(self.cap)
            slope = (1 - share).mul_(share).mul_(4)  # type: ignore[assignment]
        chosen, odds = scores.gather(1, column), scores.exp()
        total = odds.sum(-1, keepdim=True)
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        gradient = odds.mul_(counted / total).add_(is_target, alpha=-1).mul_(slope)
        return ((total.log() - chosen) * counted)[:, 0], gradient.to(logits.dtype)


def divergence(
    student: Transformer, hidden: Tensor, teacher: Transformer, states: Tensor, targets: Tensor
) -> Tensor:
    """The distillation loss, summed over the tokens that have a target. No logits are kept."""

    def chunk(ours: Tensor, theirs: Tensor, labels: Tensor) -> Tensor:
        losses = distillation_loss(student.logits(ours), teacher.logits(theirs), temperature=1.0)
        return (losses * (labels >= 0)).sum()

    pieces = (x.split(_chunk_tokens(student.head.weight)) for x in (hidden, states, targets))
    sums = [checkpoint(chunk, *piece, use_reentrant=False) for piece in zip(*pieces, strict=True)]
    return torch.stack(sums).sum()


def _chunk_tokens(head: Tensor) -> int:
    budget = CPU_CHUNK_LOGITS if is_cpu(head.device) else GPU_CHUNK_LOGITS
    return max(SMALLEST_CHUNK, budget // len(head))


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: HeadLoss, learning: bool, hidden: Tensor, head: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        dtype = autocast_dtype(hidden.device, head.dtype)
        size = _chunk_tokens(head)
        inputs, weight = hidden.to(dtype), head.to(dtype)
        nats = torch.empty_like(targets, dtype=torch.float32)
        if learning:
            ctx.gradients = torch.empty_like(inputs), torch.zeros_like(head, dtype=torch.float32)
        for chunk in (slice(start, start + size) for start in range(0, len(targets), size)):
            logits, wanted = inputs[chunk] @ weight.T, targets[chunk].clone()
            nats[chunk], gradient = loss.score(logits, wanted)
            if learning:
                torch.mm(gradient, weight, out=ctx.gradients[0][chunk])
                ctx.gradients[1].add_(gradient.T @ inputs[chunk])
        ctx.mark_non_differentiable(nats)
        return nats, nats.sum()

    @staticmethod
    def backward(ctx: Any, _: Tensor, scale: Tensor) -> Any:
        for_hidden, for_head = ctx.gradients
        del ctx.gradients
        return None, None, for_hidden * scale, for_head.mul_(scale), None
