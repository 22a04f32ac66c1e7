"""The decoding loop."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_optim.generation.drivers import Driver
from lit_optim.generation.prompts import Prompts
from lit_optim.generation.sampling import Sampling
from lit_optim.generation.stepping import Stepper

GREEDY = Sampling()


class Generation(NamedTuple):
    """`tokens` and `log_probs` are `(rows, longest)`. `lengths` includes the stop token."""

    tokens: Tensor
    log_probs: Tensor
    lengths: Tensor


def decode(
    driver: Driver,
    prompts: Prompts,
    steps: int,
    *,
    sampling: Sampling = GREEDY,
    num_samples: int = 1,
    stop_tokens: Sequence[int] = (),
    pad_token: int = 0,
    goes_on: Callable[[Tensor, int, Tensor], Tensor] | None = None,
    watch: Callable[[Tensor, Tensor], None] | None = None,
    with_log_probs: bool = False,
    use_cache: bool = True,
    compile: bool = False,
    stepper: Stepper | None = None,
) -> Generation:
    """See `generate` for most arguments.

    Args:
        goes_on: Given the numbers of some rows, the step and their tokens, says which continue.
        watch: Gets each step's tokens for all rows, and the logits of those still in the batch.
        stepper: In place of the usual one.
    """
    stepper = stepper or Stepper(driver, prompts, steps, use_cache, compile)
    with driver.decoding():
        logits = stepper.prefill(prompts, num_samples)

        rows = torch.arange(len(logits), device=logits.device)  # those in the batch, in its order
        live, lengths = torch.ones_like(rows, dtype=torch.bool), torch.zeros_like(rows)
        tokens = rows.new_full((steps, len(rows)), pad_token)
        log_probs = torch.zeros_like(tokens, dtype=torch.float32)
        draws = sampling.draws(len(rows), steps, rows.device)
        stops = rows.new_tensor(list(stop_tokens))
        read_every = 1 if watch else stepper.read_every

        for step in range(steps):
            chosen = stepper.choose(sampling, logits, None if draws is None else draws[rows, step])
            tokens[step].index_copy_(0, rows, chosen.where(live, pad_token))
            lengths.index_add_(0, rows, live.long())
            if with_log_probs:
                scores = logits.float().log_softmax(-1).gather(1, chosen[:, None])[:, 0]
                log_probs[step].index_copy_(0, rows, scores.where(live, 0))
            if watch:
                watch(tokens[step], logits)
            if step + 1 == steps:
                break
            if stop_tokens:
                live &= (chosen[:, None] != stops).all(1)
            if goes_on:
                live &= goes_on(rows, step, chosen)
            if (stop_tokens or goes_on) and step % read_every == 0:
                if not (count := int(live.sum())):
                    break
                if (order := stepper.shrink(live, count)) is not None:
                    rows, live, chosen = rows[order], live[order], chosen[order]
            logits = stepper(chosen)

    longest = int(lengths.max())
    return Generation(tokens[:longest].T.contiguous(), log_probs[:longest].T.contiguous(), lengths)
