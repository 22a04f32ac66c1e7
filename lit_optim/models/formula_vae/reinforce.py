"""REINFORCE with a leave-one-out baseline. Sequences are `(rows, length)`, padded with -100."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.models.formula_vae.formulas import CLOSE, OPEN, SLASH, ZERO
from lit_optim.training.batches import IGNORED_LABEL

SAMPLES, TEMPERATURE, ENTROPY_WEIGHT = 2, 0.8, 0.2
EXACT_REWARD, NEAR_MISS_REWARDS = 100, (50, 25, 10)
FAR_MISS_RANGE = (-100, 5)
STRUCTURE_PENALTY, DIGIT_PENALTY = 5, 10


def rewards(samples: Tensor, targets: Tensor) -> Tensor:
    """Positions are compared to the end of the longer sequence, so stopping early gains nothing."""
    length = max(samples.shape[1], targets.shape[1])
    samples, targets = (
        F.pad(x, (0, length - x.shape[1]), value=IGNORED_LABEL) for x in (samples, targets)
    )
    wrong = samples != targets
    misses, matches = wrong.sum(1), (~wrong & (targets >= 0)).sum(1)
    length_gap = ((samples >= 0).sum(1) - (targets >= 0).sum(1)).abs()

    opens, closes = targets == OPEN, targets == CLOSE
    structure = opens | closes | (targets == SLASH)
    in_fraction = (opens.cumsum(1) > closes.cumsum(1)) & ~structure
    digits = (samples - ZERO) * ((samples >= ZERO) & (samples <= ZERO + 9))
    distance = (digits - (targets - ZERO)).abs()
    costs = STRUCTURE_PENALTY * structure + DIGIT_PENALTY * (1 + 2 * distance / 9) * in_fraction
    penalty = (costs * wrong).sum(1)

    reward = (matches - 0.5 * misses - 2 * length_gap - penalty).clamp(*FAR_MISS_RANGE)
    for count, base in enumerate(NEAR_MISS_REWARDS, 1):
        reward = torch.where(misses == count, base - penalty, reward)
    return reward.masked_fill(misses == 0, EXACT_REWARD)


def policy_terms(logits: Tensor, samples: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """`samples` has adjacent rows for each target, and `logits` are those that predict them."""
    logits, real = logits.float(), samples >= 0
    tempered = (logits / TEMPERATURE).log_softmax(-1)
    log_prob = (tempered.gather(-1, samples.clamp(min=0)[..., None])[..., 0] * real).sum(1)
    untempered = logits.detach().log_softmax(-1)
    entropy = (-(untempered.exp() * untempered).sum(-1) * real).sum(1) / real.sum(1)

    reward = rewards(samples, targets.repeat_interleave(SAMPLES, 0))
    gain = (reward + ENTROPY_WEIGHT * entropy).view(-1, SAMPLES)
    advantage = gain - (gain.sum(1, keepdim=True) - gain) / (SAMPLES - 1)
    loss = -(advantage.flatten() * log_prob).mean()
    return {"reinforce": loss, "reward": reward.mean(), "entropy": entropy.mean()}
