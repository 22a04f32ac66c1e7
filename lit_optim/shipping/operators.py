"""Operators that torch's ONNX exporter lacks, or writes in a form that does not serve."""

import operator
import sys
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18

op: Any = opset18  # its annotations refuse the Python constants that it accepts


def _searchsorted(points: Any, queries: Any, out_int32: bool = False, right: bool = False) -> Any:
    """The count of the points that lie below each query."""
    below = op.LessOrEqual if right else op.Less
    counted = below(op.Unsqueeze(points, [-2]), op.Unsqueeze(queries, [-1]))
    total = op.ReduceSum(op.Cast(counted, to=TensorProto.FLOAT), [-1], keepdims=0)
    return op.Cast(total, to=TensorProto.INT64)


def _stable_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal values in their order."""
    size = op.Gather(op.Shape(x), op.Constant(value_ints=[dim]))
    return op.TopK(x, size, axis=dim, largest=descending, sorted=True)


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """Always a MatMul, since onnxruntime's quantiser passes over a Gemm."""
    product = op.MatMul(x, op.Transpose(weight, perm=[1, 0]))
    return product if bias is None else op.Add(product, bias)


def _at_most(size: Any, bound: Any) -> Any:
    """Torch's bounds on sizes that depend on the data can pass 64 bits."""
    return op.LessOrEqual(size, min(bound, sys.maxsize) if isinstance(bound, int) else bound)


TRANSLATIONS: dict[Any, Any] = {
    operator.le: _at_most,
    torch.ops.aten.linear.default: _linear,
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
    torch.ops.aten.sort.stable: _stable_sort,
}
