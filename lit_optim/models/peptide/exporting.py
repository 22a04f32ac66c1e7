"""The sequencers as ONNX graphs, which take raw peaks.

The recursive one is a single graph. The ladder's search is a loop, so it has three: `begin`, `step`
and `choose`. Each reads tensors by name from one state, and `next_x` replaces `x` there.
"""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from lit_optim.models.peptide.base import Sequencer
from lit_optim.models.peptide.data import PeptideData
from lit_optim.models.peptide.decoding import Peptides, decode
from lit_optim.models.peptide.evidence import Peaks
from lit_optim.models.peptide.ladder import Read
from lit_optim.models.peptide.ladder_module import LadderSequencer
from lit_optim.models.peptide.metrics import SequencingAccuracy
from lit_optim.models.peptide.module import PeptideSequencer
from lit_optim.models.peptide.residues import PROTON, SPECIAL_TOKENS
from lit_optim.models.peptide.search import Beams
from lit_optim.models.peptide.simulator import Simulator, Stage
from lit_optim.models.peptide.spectra import Spectra
from lit_optim.shipping.graphs import Graph, Runner, Shipment, Tensors
from lit_optim.training.datamodule import held_out_batches
from lit_optim.training.loading import seeded_generator

HELD_OUT_BATCHES = 16
RAW_AXES = {
    "mz": ("batch", "raw_peaks"),
    "intensity": ("batch", "raw_peaks"),
    "precursor_mz": ("batch",),
    "charge": ("batch",),
}


def shipment(checkpoint: dict[str, Any], val_path: str | None, with_data: bool) -> Shipment:
    kind = PeptideSequencer if "core_layers" in checkpoint["hyper_parameters"] else LadderSequencer
    model = kind.restored(checkpoint).eval()
    simulator = Simulator(model.table, model.preprocessing)
    examples = [
        raw(simulator(Stage(noise_peaks=noise), size, seeded_generator(size)).spectra)
        for size, noise in ((3, 5), (1, 0), (4, 200))
    ]
    loaders = held_out_batches(model, PeptideData, checkpoint, val_path) if with_data else [[]]
    held_out = list(itertools.islice(loaders[0], HELD_OUT_BATCHES))

    def accuracy(runners: Mapping[str, Runner]) -> float:
        metric = SequencingAccuracy(1)
        for batch in held_out:
            outputs = sequence(runners, raw(batch.spectra))
            metric.update(Peptides(*(outputs[name][None] for name in Peptides._fields)), batch)
        return float(metric.compute()["seq_acc"])

    def work(runners: Mapping[str, Runner]) -> int:
        return len(sequence(runners, raw(held_out[0].spectra))["score"])

    graphs = (_recursive if kind is PeptideSequencer else _ladder)(model, examples)
    names = [""] * SPECIAL_TOKENS + model.table.names[SPECIAL_TOKENS:]
    texts = {"model.json": json.dumps({"residues": names}, indent=2)}
    return Shipment(graphs, accuracy, "sequence accuracy", work, "spectra", texts)


def raw(spectra: Spectra) -> Tensors:
    """Peaks that preprocessing turns into these."""
    precursor_mz = spectra.precursor_mass / spectra.charge + PROTON
    columns = (spectra.mz, spectra.intensity.square(), precursor_mz, spectra.charge)
    return dict(zip(RAW_AXES, columns, strict=True))


def sequence(runners: Mapping[str, Runner], state: Tensors) -> Tensors:
    if "sequencer" in runners:
        return runners["sequencer"](state)
    state = _updated(state, runners["begin"](state))
    while len(state["live_row"]):
        state = _updated(state, runners["step"](state))
    return runners["choose"](state)


def _updated(state: Tensors, outputs: Tensors) -> Tensors:
    return state | {name.removeprefix("next_"): value for name, value in outputs.items()}


def _preprocessed(model: Sequencer, inputs: Tensors) -> Spectra:
    """With `max_peaks` columns, however many came."""
    padding = (0, model.preprocessing.max_peaks)
    mz, intensity = (F.pad(inputs[name], padding) for name in ("mz", "intensity"))
    return model.preprocessing.apply(mz, intensity, inputs["precursor_mz"], inputs["charge"])


def _recursive(model: Any, examples: list[Tensors]) -> dict[str, Graph]:
    def run(inputs: Tensors) -> Tensors:
        spectra = _preprocessed(model, inputs)
        logits = model(spectra)[-1]
        return {**decode(logits, spectra.precursor_mass, model.table)._asdict(), "logits": logits}

    return {"sequencer": Graph(model, run, examples, RAW_AXES)}


@torch.no_grad()
def _ladder(model: Any, examples: list[Tensors]) -> dict[str, Graph]:
    proposer, search = model.network.proposer, model.search(model.hparams["beams"])

    def named(prefix: str, parts: Any) -> Tensors:
        return {f"{prefix}_{name}": value for name, value in parts._asdict().items()}

    def part(prefix: str, kind: Any, state: Tensors) -> Any:
        return kind(*(state[f"{prefix}_{name}"] for name in kind._fields))

    def read_of(state: Tensors) -> Read:
        return Read(part("spectra", Spectra, state), part("peaks", Peaks, state), state["summary"])

    def begin(inputs: Tensors) -> Tensors:
        spectra, peaks, summary = proposer.read(_preprocessed(model, inputs))
        live, whole = search.begin(torch.zeros_like(summary), spectra.precursor_mass)
        parts = {"spectra": spectra, "peaks": peaks, "live": live, "whole": whole}
        outputs = {k: v for prefix, x in parts.items() for k, v in named(prefix, x).items()}
        return {"summary": summary} | {name: x.clone() for name, x in outputs.items()}

    def step(state: Tensors) -> Tensors:
        read, beams = read_of(state), (part(x, Beams, state) for x in ("live", "whole"))
        live, whole = search.step(
            lambda *x: proposer(read, *x), *beams, read.spectra.precursor_mass
        )
        return named("next_live", live) | named("next_whole", whole)

    def choose(state: Tensors) -> Tensors:
        read = read_of(state)
        found = search.best(part("whole", Beams, state), read.summary.shape[0])
        return model.choose(read, found)._asdict()

    midway, ended = [], []
    for example in examples:
        states = [begin(example)]
        while len(states[-1]["live_row"]):
            states.append(_updated(states[-1], step(states[-1])))
        midway += [states[-3], states[0], states[-2]]
        ended.append(states[-1])
    first_axis = {"live": "beams", "whole": "peptides", "peaks": "all_peaks"}
    axes = {name: (first_axis.get(name.partition("_")[0], "batch"),) for name in ended[0]}
    axes["peaks_nearest"] = ("batch",)
    ended = [{k: v for k, v in state.items() if not k.startswith("live")} for state in ended]
    return {
        "begin": Graph(model, begin, examples, RAW_AXES),
        "step": Graph(model, step, midway, axes),
        "choose": Graph(model, choose, ended, axes, ["mass_error_ppm"]),
    }
