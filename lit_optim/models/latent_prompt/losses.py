"""All four losses from one pass through a frozen model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.models.latent_prompt.batches import FIRST_TOKENS, Targets
from lit_optim.models.latent_prompt.frozen import FrozenLM
from lit_optim.nn.distillation import distillation_loss

TEMPERATURE = 2.0
FIRST_TOKEN_WEIGHT, MOST_BOOST, FIRST_TOKENS_WEIGHT = 0.5, 8.0, 0.5


def losses(
    model: FrozenLM, prompt: Tensor, targets: Targets, distillation_weight: float
) -> dict[str, Tensor]:
    """`prompt` is `(rows, length, width)`: the prefix and the anchor, as embeddings."""
    answers, rows = targets.answers, len(targets.answers)
    embeddings = torch.cat([prompt, model.embed(answers[:, :-1].clamp(min=0))], 1)

    # Real tokens, by position and then by row, so that the distilled ones lead. Only in a part of
    # a split batch do the counts reach into the padding, which `real` then leaves out.
    order = (answers.T < 0).flatten().byte().argsort(stable=True)[: targets.tokens]
    position, row = order // rows, order % rows
    labels, early = answers[row, position], slice(targets.first_tokens)
    real = labels >= 0
    states = None
    if targets.teacher is not None:
        states = targets.teacher[row[early], position[early].clamp(max=FIRST_TOKENS - 1)]
    logits = model.logits(
        embeddings, row * embeddings.shape[1] + prompt.shape[1] - 1 + position, states
    )
    student, teacher = logits.split([len(labels), len(logits) - len(labels)])
    nats = F.cross_entropy(student.float(), labels, reduction="none")

    # The mean over the rows at each of the first positions, and then over those positions.
    present = (answers >= 0).sum(0)
    positions = (present[:FIRST_TOKENS] > 0).sum()
    shares = (real & (position < FIRST_TOKENS)) / (present[position] * positions).clamp(min=1)

    whole, first, leading = nats.sum() / real.sum(), nats[:rows].mean(), (nats * shares).sum()
    boost = (first / whole.clamp(min=1e-8)).detach().clamp(1, MOST_BOOST)
    loss = whole + FIRST_TOKEN_WEIGHT * boost * first + FIRST_TOKENS_WEIGHT * leading
    terms = {"answer": whole, "first_token": first, "first_tokens": leading}
    if states is not None:
        divergence = distillation_loss(student[: len(teacher)], teacher, TEMPERATURE)
        terms["distillation"] = (divergence * shares[: len(teacher)]).sum()
        loss = loss + distillation_weight * terms["distillation"]
    return {"loss": loss, **terms}
