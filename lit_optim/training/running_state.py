"""What a forward pass changes besides gradients: buffers and metrics."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric


class RunningState:
    """A copy that is cheap enough to make at every step."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._metrics: dict[int, dict[str, Any]] = {}
        for module in modules:
            if isinstance(module, Metric):
                self._metrics[id(module)] = {
                    name: len(value) if isinstance(value, list) else _copy(value)
                    for name, value in module.metric_state.items()
                }
            for name, buffer in module.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    self._buffers.append((module, name, _copy(buffer)))

    def restore(self, modules: Iterable[nn.Module]) -> None:
        """A metric among `modules` that was not there before is reset."""
        for module, name, saved in self._buffers:
            getattr(module, name).data = _copy(saved)
        for metric in (module for module in modules if isinstance(module, Metric)):
            if id(metric) not in self._metrics and metric.metric_state:
                metric.reset()
            for name, saved in self._metrics.get(id(metric), {}).items():
                value = _copy(saved) if torch.is_tensor(saved) else getattr(metric, name)[:saved]
                setattr(metric, name, value)


def has_running_state(module: nn.Module) -> bool:
    return isinstance(module, Metric) or next(module.buffers(recurse=False), None) is not None


def _copy(tensor: Any) -> Tensor:
    return tensor.detach().clone()
