"""Whether a model gives known answers: when it decodes, and under teacher forcing."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.errors import require
from lit_optim.generation.drivers import Driver
from lit_optim.generation.loop import Generation, decode
from lit_optim.generation.prompts import Prompts

CLEAR_MARGIN = 1.0  # between two logits; rounding in half precision stays below it


class Match(NamedTuple):
    """A flag for each row. `disagrees` leaves out ties."""

    decoded: Tensor
    forced: Tensor
    disagrees: Tensor


def until_wrong(driver: Driver, prompts: Prompts, targets: Tensor, lengths: Tensor) -> Generation:
    """Greedy decoding, in which a row ends with its target or with its first wrong token."""
    longest = int((prompts.tokens.shape[1] - prompts.pads + lengths).max())
    require(
        driver.limit is None or longest <= driver.limit + 1,
        f"A prompt and its answer have {longest} tokens, and the model's context limit is "
        f"{driver.limit}.",
    )

    def goes_on(rows: Tensor, step: int, chosen: Tensor) -> Tensor:
        return (chosen == targets[rows, step]) & (lengths[rows] > step + 1)

    return decode(driver, prompts, int(lengths.max()), goes_on=goes_on)


def match(
    driver: Driver, prompts: Prompts, targets: Tensor, lengths: Tensor, rows_at_once: int
) -> Match:
    """Teacher forcing holds logits for whole answers, so it takes only `rows_at_once`."""
    written = until_wrong(driver, prompts, targets, lengths)
    tokens = F.pad(written.tokens, (0, targets.shape[1] - written.tokens.shape[1]))
    columns = torch.arange(targets.shape[1], device=targets.device)
    counted, reached = columns < lengths[:, None], columns < written.lengths[:, None]
    decoded = ((tokens == targets) & reached | ~counted).all(1)

    forced, disagrees = torch.empty_like(decoded), torch.empty_like(decoded)
    for rows in lengths.argsort().split(rows_at_once):
        part = rows, slice(int(lengths[rows].max()))
        logits = driver.forced_logits(prompts.pick(rows), targets[part].clamp(min=0))
        best, choices = logits.max(-1)
        forced[rows] = ((choices == targets[part]) | ~counted[part]).all(1)
        margins = best - logits.gather(-1, tokens[part][..., None])[..., 0]
        disagrees[rows] = ((margins > CLEAR_MARGIN) & reached[part]).any(1)
    return Match(decoded, forced, disagrees)
