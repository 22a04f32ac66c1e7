"""The formula VAE as ONNX graphs: from a composition to a latent, to a memory, and to logits."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_optim.generation.api import generate
from lit_optim.metrics.exact_match import SequenceExactMatch
from lit_optim.models.formula_vae.batches import Batch, Sample, mole_fractions
from lit_optim.models.formula_vae.data import FormulaData
from lit_optim.models.formula_vae.descriptors import describe
from lit_optim.models.formula_vae.formulas import (
    ATOMIC_NUMBERS,
    END,
    SLOTS,
    START,
    VOCABULARY,
    parse,
)
from lit_optim.models.formula_vae.module import FormulaVAE, shifted
from lit_optim.shipping.graphs import Graph, Runner, Shipment, Tensors
from lit_optim.training.datamodule import held_out_batches

EXAMPLES = (("YBa2Cu3O7", 92.0), ("MgB2", 39.0), ("Nb", torch.nan), ("La1.85Sr0.15CuO4", 38.0))
HELD_OUT_BATCHES = 4


def shipment(checkpoint: dict[str, Any], val_path: str | None, with_data: bool) -> Shipment:
    model = FormulaVAE.restored(checkpoint).eval()
    featurizer = model.featurizer

    def encode(inputs: Tensors) -> Tensors:
        elements, amounts = inputs["elements"], inputs["amounts"]
        descriptors = describe(featurizer.table, elements, mole_fractions(amounts))
        numbers = featurizer.standardized(torch.cat([inputs["tc"][:, None], descriptors], 1))
        return {"latent": model.encoder(elements, amounts, numbers)[0]}

    def expand(inputs: Tensors) -> Tensors:
        return {"memory": model.remembered(inputs["latent"])}

    def decode(inputs: Tensors) -> Tensors:
        return {"logits": model.decoder(inputs["tokens"], inputs["memory"])}

    def composition(batch: Batch) -> Tensors:
        tc = featurizer.kelvin(batch.numbers[:, 0])
        return {"elements": batch.elements, "amounts": batch.amounts, "tc": tc}

    def spell(runners: Mapping[str, Runner], batch: Batch) -> Tensor:
        return generate(
            lambda tokens, memory: runners["decoder"]({"tokens": tokens, "memory": memory})[
                "logits"
            ],
            [[START]] * len(batch.line),
            context=runners["memory"](runners["encoder"](composition(batch))),
            max_new_tokens=batch.labels.shape[1],
            stop_tokens=END,
        )

    def exact_match(runners: Mapping[str, Runner]) -> float:
        """From one parallel pass, which gets the same formulas right as decoding does."""
        metric = SequenceExactMatch(END)
        for batch in held_out:
            memory = runners["memory"](runners["encoder"](composition(batch)))
            logits = runners["decoder"]({"tokens": shifted(batch.labels), **memory})["logits"]
            metric.update(logits, batch.labels)
        return float(metric.compute()["exact_match"])

    samples = [Sample(parse(formula), tc) for formula, tc in EXAMPLES]
    batches = [featurizer(part) for part in (samples[:3], samples[3:], samples)]
    compositions = [composition(batch) for batch in batches]
    compositions[0]["tc"][2] = torch.nan
    with torch.no_grad():
        latents = list(map(encode, compositions))
        sequences = [
            {"tokens": shifted(batch.labels[:, :length]), **expand(latent)}
            for batch, latent, length in zip(batches, latents, (7, 1, 20), strict=True)
        ]
    rows = ("batch",)
    graphs = {
        "encoder": Graph(model, encode, compositions, dict.fromkeys(compositions[0], rows)),
        "memory": Graph(model, expand, latents, {"latent": rows}),
        "decoder": Graph(model, decode, sequences, {"tokens": ("batch", "length"), "memory": rows}),
    }
    loader = held_out_batches(model, FormulaData, checkpoint, val_path) if with_data else ()
    held_out = list(itertools.islice(loader, HELD_OUT_BATCHES))
    facts = {"vocabulary": VOCABULARY, "start": START, "end": END, "slots": SLOTS}
    facts |= {"max_tokens": model.decoder.context_limit, "atomic_numbers": ATOMIC_NUMBERS}
    texts = {"model.json": json.dumps(facts, indent=2)}
    return Shipment(
        graphs, exact_match, "exact match", lambda x: len(spell(x, batches[2])), "formulas", texts
    )
