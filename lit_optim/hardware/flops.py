"""Counting the FLOPs of real steps."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten


def _attention(query: Tensor, key: Tensor, *_: Any, **__: Any) -> int:
    return 4 * query.numel() * key.shape[-2]


def _recurrent_layer(
    x: Tensor, input_weight: Tensor, hidden_weight: Tensor, *_: Any, **__: Any
) -> int:
    return 2 * math.prod(x.shape[:-1]) * (input_weight.numel() + hidden_weight.numel())


def _cudnn_recurrent(x: Tensor, weights: list[Tensor], *_: Any, **__: Any) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2)


# What torch's own formulas lack. A backward pass costs twice its forward pass.
FORMULAS: dict[Any, Callable[..., int]] = {
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *a, **k: (
        2 * _attention(*a)
    ),
    aten.mkldnn_rnn_layer: _recurrent_layer,
    aten.mkldnn_rnn_layer_backward: lambda *a, **k: 2 * _recurrent_layer(*a),
    aten._cudnn_rnn: _cudnn_recurrent,
    aten._cudnn_rnn_backward: lambda *a, **k: 2 * _cudnn_recurrent(*a),
}
# An operator with one of these in its name and no formula makes the count untrustworthy.
HEAVY = ("attention", "attn", "rnn", "conv2d", "conv3d", "_mm", "._trilinear", "matmul")


class FlopCounter(TorchDispatchMode):
    """Counts the matmul, convolution and attention FLOPs of whatever runs inside it.

    Unlike `FlopCounterMode`, it neither decomposes operators nor switches compilation off, so the
    counted step computes what any other would. Recomputed activations are not counted.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.paused = False
        self.uncounted: set[str] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        recomputing = torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1
        if not self.paused and not recomputing:
            operator = getattr(func, "_overloadpacket", func)
            if formula := FORMULAS.get(operator) or flop_registry.get(operator):
                named = {key: value for key, value in (kwargs or {}).items() if key != "out"}
                self.flops += formula(*args, **named, out_val=result)
            elif any(word in str(operator) for word in HEAVY):
                self.uncounted.add(str(operator))
        return result
