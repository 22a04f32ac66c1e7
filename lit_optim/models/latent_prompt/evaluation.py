"""How well a frozen model answers from a prompt, and the table that compares kinds of prompt."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_optim.generation.api import driver_for, prepare, ready_to_decode
from lit_optim.generation.loop import decode
from lit_optim.metrics.answers import answer_f1, answer_match, words
from lit_optim.models.latent_prompt.frozen import FrozenLM
from lit_optim.models.latent_prompt.template import MAX_ANSWER_TOKENS, Template
from lit_optim.tables import align

QUANTIZATION_GROUP = 32  # values that share one float16 scale
TITLES = {
    "exact_match": "EM %", "f1": "F1 %", "nll": "NLL", "top1": "top-1 %", "top5": "top-5 %",
    "distinct": "distinct %", "payload_bytes": "bytes",
}  # fmt: skip


class Outcome(NamedTuple):
    """Of one example. `rank` is that of the target's first token, from 0."""

    answer: str
    references: tuple[str, ...]
    nats: float
    tokens: int
    rank: int
    payload_bytes: int


def transmitted(latent: Tensor, bits: int) -> tuple[Tensor, int]:
    """`(rows, slots, width)` latents as their receiver has them, and the bytes that each takes."""
    values = latent[0].numel()
    if bits == 16:
        return latent.half().float(), 2 * values
    groups = F.pad(latent.float().flatten(1), (0, -values % QUANTIZATION_GROUP))
    groups, levels = groups.unflatten(1, (-1, QUANTIZATION_GROUP)), 2 ** (bits - 1) - 1
    scales = (groups.abs().amax(-1, keepdim=True) / levels).clamp(min=1e-7).half().float()
    rounded = (groups / scales).round().clamp(-levels, levels) * scales
    size = math.ceil(values * bits / 8) + 2 * groups.shape[1]
    return rounded.flatten(1)[:, :values].view_as(latent), size


def answers(model: FrozenLM, template: Template, prompts: Sequence[Tensor]) -> list[str]:
    """The first line of the greedy continuation of each `(length, width)` prompt."""
    if len(prompts) > 1 and all(prompt is prompts[0] for prompt in prompts):
        return answers(model, template, prompts[:1]) * len(prompts)
    driver = driver_for(model.model)
    written: list[list[int]] = [[] for _ in prompts]

    def on_first_line(rows: Tensor, step: int, tokens: Tensor) -> Tensor:
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            written[row].append(token)
        texts = (template.spell(written[row]).lstrip() for row in rows.tolist())
        return torch.tensor(["\n" not in text for text in texts], device=rows.device)

    embeddings = pad_sequence(list(prompts), batch_first=True)
    mask = pad_sequence([x.new_ones(len(x)) for x in prompts], batch_first=True)
    with ready_to_decode(model.model):
        tokens = decode(
            driver,
            prepare(driver, embeddings, mask, {}),
            MAX_ANSWER_TOKENS + 1,
            stop_tokens=[template.stop, *driver.stop_tokens],
            pad_token=template.stop,
            goes_on=on_first_line,
        ).tokens
    return [template.spell(row).strip().partition("\n")[0].strip() for row in tokens.tolist()]


def likelihoods(
    model: FrozenLM, prompts: Sequence[Tensor], targets: Sequence[list[int]]
) -> list[tuple[float, int, int]]:
    """For each target: its nats, its tokens and the rank of the first."""
    labels = [torch.tensor(target, device=model.device) for target in targets]
    rows = [torch.cat([x, model.embed(y[:-1])]) for x, y in zip(prompts, labels, strict=True)]
    embeddings = pad_sequence(rows, batch_first=True)
    places = [
        number * embeddings.shape[1] + len(prompt) - 1 + step
        for number, (prompt, target) in enumerate(zip(prompts, targets, strict=True))
        for step in range(len(target))
    ]
    logits = model.logits(embeddings, torch.tensor(places, device=model.device)).float()
    return [
        (float(F.cross_entropy(x, y, reduction="sum")), len(y), int((x[0] > x[0, y[0]]).sum()))
        for x, y in zip(logits.split(list(map(len, targets))), labels, strict=True)
    ]


def scores(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """`distinct` is the number of different answers, as a share of the examples."""
    sums = {
        "exact_match": sum(answer_match(x.answer, x.references) for x in outcomes),
        "f1": sum(answer_f1(x.answer, x.references) for x in outcomes),
        "top1": sum(x.rank < 1 for x in outcomes),
        "top5": sum(x.rank < 5 for x in outcomes),
        "distinct": len({tuple(words(x.answer)) for x in outcomes}),
        "payload_bytes": sum(x.payload_bytes for x in outcomes),
    }
    nll = sum(x.nats for x in outcomes) / sum(x.tokens for x in outcomes)
    return {"nll": nll} | {name: total / len(outcomes) for name, total in sums.items()}


def table(results: dict[tuple[str, str], dict[str, float]]) -> str:
    """A line for each model and condition."""

    def cell(name: str, value: float) -> str:
        if TITLES[name].endswith("%"):
            return f"{100 * value:.1f}"
        return f"{value:.2f}" if name == "nll" else f"{value:,.0f}"

    lines = [
        (model, condition.replace("_", " "), *(cell(name, row[name]) for name in TITLES))
        for (model, condition), row in results.items()
    ]
    return align([("model", "prompt", *TITLES.values()), *lines], range(2, 2 + len(TITLES)))
