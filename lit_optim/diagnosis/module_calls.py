"""Seeing modules being called, without hooks.

A hook would make `torch.compile` compile again, and switches off torch's fused encoder kernel.
The slot that `Module.compile` fills has neither effect, and copies of a module leave it out.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

SLOT = "_compiled_call_impl"


class Listener(Protocol):
    def module_starts(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None: ...

    def module_returns(self, name: str, module: nn.Module) -> None: ...


class ModuleCalls:
    """Tells `listeners` of each uncompiled call to a module that has parameters."""

    def __init__(self, root: nn.Module) -> None:
        from torch._dynamo.eval_frame import skip_code

        self.listeners: list[Listener] = []
        self._starts, self._returns = map(
            torch.compiler.disable, (self._tell_start, self._tell_end)
        )
        self._replaced: list[tuple[nn.Module, Any]] = []
        for name, module in root.named_modules():
            scripted = isinstance(module, torch.jit.ScriptModule)
            if not scripted and next(module.parameters(), None) is not None:
                self._replaced.append((module, vars(module).get(SLOT)))
                vars(module)[SLOT] = call = self._watched(name or type(module).__name__, module)
                skip_code(call.__code__)

    def close(self) -> None:
        while self._replaced:
            module, original = self._replaced.pop()
            del vars(module)[SLOT]
            if original is not None:
                vars(module)[SLOT] = original

    def _watched(self, name: str, module: nn.Module) -> Callable[..., Any]:
        inner = getattr(module, SLOT) or module._call_impl

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self.listeners:
                return inner(*args, **kwargs)
            self._starts(name, module, args, kwargs)
            output = inner(*args, **kwargs)
            self._returns(name, module)
            return output

        return call

    def _tell_start(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        for listener in self.listeners:
            listener.module_starts(name, module, args, kwargs)

    def _tell_end(self, name: str, module: nn.Module) -> None:
        for listener in self.listeners:
            listener.module_returns(name, module)
