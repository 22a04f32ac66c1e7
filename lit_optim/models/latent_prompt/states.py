"""Frozen models' hidden states, computed once for each example and then read from disk."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import BinaryIO

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from tqdm import tqdm

from lit_optim.models.latent_prompt.frozen import Frozen
from lit_optim.training.cache import cached_file
from lit_optim.training.loading import within_budget

SHARD_ROWS = 1024  # an interrupted run keeps its finished shards, and ranks share the work
PASS_TOKENS = {"cpu": 2048, "other": 16_384}


def cached_states(
    trainer: Trainer,
    model: Frozen,
    rows: Sequence[list[int]],
    counts: Sequence[int],
    compute: Callable[[list[list[int]], list[int]], list[Tensor]],
) -> list[Tensor]:
    """`(count, width)` states for each row of tokens, as views of memory-mapped files.

    A file is named by the weights and the tokens, which cover the tokenizer, template and data.
    """

    @torch.no_grad()
    def write(part: slice, file: BinaryIO) -> None:
        tokens, kept = rows[part], counts[part]
        lengths = torch.tensor(list(map(len, tokens)))
        states: dict[int, Tensor] = {}
        budget = PASS_TOKENS.get(model.device.type, PASS_TOKENS["other"])
        batches = within_budget(lengths.argsort(stable=True), lengths, SHARD_ROWS, budget)
        title = f"Caching {model.name}, {part.start:,} of {len(rows):,}"
        silent = not (trainer.is_global_zero and trainer.progress_bar_callback)
        for batch in map(Tensor.tolist, tqdm(batches, title, leave=False, disable=silent)):
            found = compute([tokens[n] for n in batch], [kept[n] for n in batch])
            states |= zip(batch, found, strict=True)
        torch.save(torch.cat([states[n] for n in range(len(tokens))]).to("cpu", model.dtype), file)

    def shard(start: int) -> list[Tensor]:
        part = slice(start, start + SHARD_ROWS)
        key = json.dumps([model.fingerprint, str(model.dtype), rows[part], counts[part]])
        name = f"latent_prompt/{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt"
        build = functools.partial(cached_file, name, functools.partial(write, part))
        path = build()
        try:
            flat = torch.load(path, mmap=True, weights_only=True)
        except Exception:  # torch raises a different type for each kind of damage
            path.unlink(missing_ok=True)
            flat = torch.load(build(), mmap=True, weights_only=True)
        return list(flat.split(list(counts[part])))

    starts = range(0, len(rows), SHARD_ROWS)
    shards = {start: shard(start) for start in starts[trainer.global_rank :: trainer.world_size]}
    return [states for start in starts for states in shards.get(start) or shard(start)]
