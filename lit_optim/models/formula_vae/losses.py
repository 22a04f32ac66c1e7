"""The supervised losses, one value for each formula."""

import torch.nn.functional as F
from torch import Tensor

from lit_optim.models.formula_vae.batches import Batch, mole_fractions
from lit_optim.models.formula_vae.encoder import Rebuilt
from lit_optim.nn.distillation import distillation_loss

LABEL_SMOOTHING, DISTILLATION_TEMPERATURE = 0.1, 1.0
# Each weight moves linearly from its first value to its second.
WEIGHTS = {
    "tokens": (1, 1),
    "tc": (5, 10),
    "descriptors": (1, 2),
    "fractions": (2, 2),
    "count": (0.5, 0.5),
    "kl": (1e-4, 1e-4),
}
RAMP_EPOCHS = 30


def token_losses(logits: Tensor, batch: Batch) -> Tensor:
    """Smoothed focal loss for each formula.

    It is divided by the data set's mean length, so that a token counts the same in a batch of
    short formulas as in one of long ones.
    """
    log_probs = logits.float().log_softmax(-1)
    right = log_probs.gather(-1, batch.labels.clamp(min=0)[..., None])[..., 0]
    smoothed = -right.lerp(log_probs.mean(-1), LABEL_SMOOTHING)
    return ((1 - right.exp()).square() * smoothed * (batch.labels >= 0)).sum(1) / batch.mean_length


def teacher_losses(logits: Tensor, taught: Tensor, batch: Batch) -> Tensor:
    divergence = distillation_loss(logits, taught, DISTILLATION_TEMPERATURE)
    return (divergence * (batch.labels >= 0)).sum(1) / batch.mean_length


def number_losses(
    rebuilt: Rebuilt, mean: Tensor, log_variance: Tensor, batch: Batch
) -> dict[str, Tensor]:
    errors = F.mse_loss(rebuilt.numbers, batch.numbers, reduction="none")
    occupied = batch.elements > 0
    count = occupied.sum(1)
    fractions = (rebuilt.amounts[:, :-1] - mole_fractions(batch.amounts)).square() * occupied
    return {
        "tc": errors[:, 0],
        "descriptors": errors[:, 1:].mean(1),
        "fractions": fractions.sum(1) / count,
        "count": (rebuilt.amounts[:, -1] - count).square(),
        "kl": (mean.square() + log_variance.exp() - 1 - log_variance).mean(1) / 2,
    }


def weighted(terms: dict[str, Tensor], epoch: int) -> Tensor:
    progress = min(1, epoch / RAMP_EPOCHS)
    return sum(terms[name] * (a + (b - a) * progress) for name, (a, b) in WEIGHTS.items())  # type: ignore[return-value]
