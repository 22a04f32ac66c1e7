"""The GPT as one ONNX graph with its cache, and as a model for `generate` that runs that graph."""

import functools
import json
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.errors import require
from lit_optim.generation.api import generate
from lit_optim.generation.cache import KVCache
from lit_optim.models.gpt.data import ChatData, TextData
from lit_optim.models.gpt.module import GPT
from lit_optim.models.gpt.network import Shape, Transformer
from lit_optim.models.gpt.tokenizer import Special, Tokenizer
from lit_optim.shipping import graphs
from lit_optim.shipping.graphs import Graph, Runner, Shipment, Tensors
from lit_optim.training.cache import cached_file, weights_digest
from lit_optim.training.datamodule import held_out_batches

HELD_OUT_TOKENS, TIMED_TOKENS = 16_384, 100
MAX_INT8_SOURCE_BYTES = 1536 * 2**20  # torch writes larger graphs as two files
MASKED = -1e9


def step(network: Transformer, inputs: Tensors) -> Tensors:
    """`mask` covers the past tokens and then the new ones. Only new keys and values come back."""
    tokens, mask, outputs = inputs["tokens"], inputs["mask"], {}
    count, past = tokens.shape[1], inputs["past_key_0"].shape[2]
    new = torch.arange(count) + past
    positions = (mask.long().cumsum(1).index_select(1, new) - 1).clamp(min=0)
    visible = mask[:, None, None, None] & (torch.arange(mask.shape[1]) <= new[:, None])
    bias = torch.where(visible, 0.0, MASKED)

    def attend(depth: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """In two parts, so that the past is never copied. Heads that share keys are one query."""
        outputs[f"key_{depth}"], outputs[f"value_{depth}"] = key, value
        rows, heads, _, dim = query.shape
        query = (query * dim**-0.5).reshape(rows, key.shape[1], -1, dim)
        scores = torch.cat([query @ inputs[f"past_key_{depth}"].mT, query @ key.mT], -1)
        weights = (scores.unflatten(2, (heads // key.shape[1], count)) + bias).softmax(-1)
        old, fresh = weights.flatten(2, 3).split([past, count], -1)
        return (old @ inputs[f"past_value_{depth}"] + fresh @ value).reshape(
            rows, heads, count, dim
        )

    x, rotation = network.embed(tokens, positions)
    for depth, block in enumerate(network.blocks):
        x = block(x, rotation, functools.partial(attend, depth))
    hidden = network.norm(x.index_select(1, inputs["columns"]))
    return {"logits": network.logits(hidden), **outputs}


def _past(shape: Shape, rows: int, length: int) -> Tensors:
    size = (rows, shape.kv_heads, length, shape.width // shape.heads)
    layers = range(shape.depth)
    return {f"past_{kind}_{n}": torch.randn(size) for n in layers for kind in ("key", "value")}


def graph(network: Transformer) -> Graph:
    shape = network.shape

    def example(rows: int, past: int, count: int, kept: int) -> Tensors:
        tokens = torch.randint(shape.vocab_size, (rows, count))
        mask = torch.arange(past + count) >= torch.arange(rows)[:, None]
        mask &= mask.cumsum(1) <= shape.context
        columns = torch.arange(count - kept, count)
        return {"tokens": tokens, "mask": mask, "columns": columns, **_past(shape, rows, past)}

    examples = [example(2, 7, 5, 3), example(1, 0, 9, 9), example(3, 11, 1, 1)]
    axes: dict[str, Any] = dict.fromkeys(examples[0], ("batch", None, "past"))
    axes |= {"tokens": ("batch", "new"), "mask": ("batch", "total"), "columns": ("wanted",)}
    return Graph(network, functools.partial(step, network), examples, axes)


class ExportedGPT:
    """A `Decoder`."""

    has_own_threads = True

    def __init__(self, runner: Runner, shape: Shape, stop_tokens: list[int]) -> None:
        self.runner, self.shape = runner, shape
        self.context_limit, self.stop_tokens = shape.context, stop_tokens

    def __call__(self, tokens: Tensor) -> Tensor:
        mask, columns = torch.ones_like(tokens, dtype=torch.bool), torch.arange(tokens.shape[1])
        inputs = {"tokens": tokens, "mask": mask, "columns": columns}
        return self.runner(inputs | _past(self.shape, len(tokens), 0))["logits"]

    def next_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self._step(tokens, cache, torch.tensor([tokens.shape[1] - 1]))[:, 0]

    def last_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self._step(tokens, cache, torch.arange(tokens.shape[1]))

    def _step(self, tokens: Tensor, cache: KVCache, columns: Tensor) -> Tensor:
        inputs = {
            "tokens": tokens,
            "mask": cache.columns >= cache.pads[:, None],
            "columns": columns,
        }
        if not cache.start:
            inputs |= _past(self.shape, len(tokens), 0)
        for n in range(self.shape.depth if cache.start else 0):
            inputs[f"past_key_{n}"], inputs[f"past_value_{n}"] = cache.earlier(n)
        outputs = self.runner(inputs)
        for n in range(self.shape.depth):
            cache.append(n, outputs[f"key_{n}"], outputs[f"value_{n}"])
        return outputs["logits"]


def in_int8(model: GPT) -> ExportedGPT:
    """The graph is exported once for each set of weights, and then found in the cache."""
    shape = model.network.shape
    require(
        sum(weight.nbytes for weight in model.network.parameters()) < MAX_INT8_SOURCE_BYTES,
        "generate --int8 takes models of up to 1.5 GiB. Use `export --int8` for larger ones.",
    )

    def write(file: BinaryIO) -> None:
        print("Quantising this model, which is done once.", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            exact, small = Path(folder, "exact.onnx"), Path(folder, "small.onnx")
            graphs.write(graph(model.network.eval()), exact)
            graphs.quantize(exact, small)
            file.write(small.read_bytes())

    key = weights_digest(model, repr((type(model.network).__name__, shape)))
    session = graphs.Session(cached_file(f"int8/gpt-{key}.onnx", write))
    return ExportedGPT(session, shape, model.stop_tokens)


def shipment(checkpoint: dict[str, Any], val_path: str | None, with_data: bool) -> Shipment:
    model = GPT.restored(checkpoint).eval()
    shape, tokenizer = model.network.shape, model.tokenizer
    assert tokenizer is not None
    kind = (
        ChatData
        if "prompt_column" in checkpoint.get("datamodule_hyper_parameters", {})
        else TextData
    )
    rows = (
        list(_sequences(held_out_batches(model, kind, checkpoint, val_path))) if with_data else []
    )

    def exported(runners: Mapping[str, Runner]) -> ExportedGPT:
        return ExportedGPT(runners["gpt"], shape, model.stop_tokens)

    def decode(runners: Mapping[str, Runner]) -> int:
        prompt = rows[0][0][None, : min(TIMED_TOKENS, shape.context // 2)]
        count = min(TIMED_TOKENS, shape.context // 2)
        return generate(exported(runners), prompt, max_new_tokens=count, stop_tokens=[]).numel()

    special = {token.name.lower(): tokenizer.special(token) for token in Special}
    facts = {**shape._asdict(), "chat": tokenizer.chat, "special_tokens": special}
    return Shipment(
        {"gpt": graph(model.network)},
        lambda runners: _bits_per_byte(exported(runners), tokenizer, rows),
        "bits per byte",
        decode,
        "tokens",
        {"tokenizer.json": tokenizer.definition, "model.json": json.dumps(facts, indent=2)},
    )


def _sequences(batches: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The tokens and targets of each window or conversation, up to a fixed amount in all."""
    total = 0
    for batch in batches:
        for row, (tokens, targets) in enumerate(zip(batch.input_ids, batch.targets, strict=True)):
            starts = [] if batch.positions is None else (batch.positions[row] == 0).nonzero()[1:, 0]
            for pair in zip(tokens.tensor_split(starts), targets.tensor_split(starts), strict=True):
                if (pair[1] >= 0).any():
                    yield pair
            if (total := total + len(tokens)) >= HELD_OUT_TOKENS:
                return


def _bits_per_byte(
    model: ExportedGPT, tokenizer: Tokenizer, rows: list[tuple[Tensor, Tensor]]
) -> float:
    nats, size = 0.0, 0
    for tokens, targets in rows:
        sizes = tokenizer.token_bytes[targets.clamp(min=0)] * (targets >= 0)
        nats += float(
            F.cross_entropy(model(tokens[None])[0], targets, reduction="none")[sizes > 0].sum()
        )
        size += int(sizes.sum())
    return nats / (math.log(2) * size)
