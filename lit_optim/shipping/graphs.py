"""From a PyTorch function to an ONNX file that has been checked, and on to INT8."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_optim.errors import InputError, import_extra

TOLERANCE = 1e-3  # of an output's largest value
INT8_BLOCK = 128  # weights that share a scale
Tensors = dict[str, Tensor]
Runner = Callable[[Tensors], Tensors]


@dataclass
class Graph:
    """One ONNX file.

    Args:
        module: Holds the weights that `run` uses.
        run: From named inputs to named outputs.
        examples: The first is traced, and all are checked. They should differ in every size.
        axes: For each input, the names of the axes whose size may change.
        may_be_nan: Outputs in which NaN has a meaning.
    """

    module: nn.Module
    run: Runner
    examples: Sequence[Tensors]
    axes: Mapping[str, Sequence[str | None]]
    may_be_nan: Sequence[str] = ()


@dataclass
class Shipment:
    """All that a model exports.

    Args:
        graphs: By the stem of the file's name.
        texts: Other files, by name.
        evaluate: Given a runner for each graph, the `quality` on held-out data.
        work: Likewise, does a typical job. Returns its size in `unit`s.
    """

    graphs: dict[str, Graph]
    evaluate: Callable[[Mapping[str, Runner]], float]
    quality: str
    work: Callable[[Mapping[str, Runner]], int]
    unit: str
    texts: dict[str, str] = field(default_factory=dict)


class Session:
    """A file in onnxruntime, with as many threads as torch has."""

    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch runs between
        self.session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.inputs = [each.name for each in self.session.get_inputs()]
        self.outputs = [each.name for each in self.session.get_outputs()]

    def __call__(self, inputs: Tensors) -> Tensors:
        arrays = self.session.run(None, {name: inputs[name].numpy() for name in self.inputs})
        return dict(zip(self.outputs, map(torch.from_numpy, arrays), strict=True))


class _Positional(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.model, self.run, self.names = graph.module, graph.run, list(graph.examples[0])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.run(dict(zip(self.names, inputs, strict=True))).values())


@torch.no_grad()
def write(graph: Graph, path: Path) -> float:
    """Returns the largest relative difference between onnxruntime and PyTorch."""
    import_extra("onnxscript", "export")
    from lit_optim.shipping.operators import TRANSLATIONS

    example = graph.examples[0]
    shapes = [{n: axis for n, axis in enumerate(graph.axes[name]) if axis} for name in example]
    with quiet():
        program = torch.onnx.export(
            _Positional(graph).eval(),
            tuple(tensor.clone() for tensor in example.values()),
            input_names=list(example),
            output_names=list(graph.run(example)),
            dynamic_shapes=(tuple(shapes),),
            custom_translation_table=TRANSLATIONS,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)
    session = Session(path)
    return max(
        _difference(path, session(x), graph.run(x), graph.may_be_nan) for x in graph.examples
    )


def _difference(path: Path, actual: Tensors, expected: Tensors, may_be_nan: Sequence[str]) -> float:
    errors = [0.0]
    for name, ours in expected.items():
        theirs, error = actual[name], torch.inf
        if theirs.shape == ours.shape:
            same = (theirs == ours) | (theirs.isnan() & ours.isnan() & (name in may_be_nan))
            gaps = (theirs.double() - ours.double()).where(~same, 0).abs().flatten()
            scale = ours.double().nan_to_num(0, 0, 0).abs().flatten()
            error = float(gaps.max() / scale.max().clamp(min=1)) if len(gaps) else 0.0
        if not error <= TOLERANCE:
            raise InputError(
                f"Nothing was written: in {path.name}, onnxruntime's {name} differs from "
                f"PyTorch's by {error:.2g} of its size. Check the checkpoint for NaN weights."
            )
        errors.append(error)
    return max(errors)


def quantize(source: Path, target: Path) -> None:
    """Matrices get 8-bit weights, and each row of their input is rounded to 8 bits as it comes."""
    with quiet():
        tools: Any = import_extra("onnxruntime.quantization.matmul_nbits_quantizer", "export")
        quantizer = tools.MatMulNBitsQuantizer(
            str(source), bits=8, block_size=INT8_BLOCK, is_symmetric=True, accuracy_level=4
        )
        quantizer.process()
        quantizer.model.save_model_to_file(str(target), Path(f"{source}.data").exists())


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
