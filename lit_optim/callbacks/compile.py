"""`torch.compile` as a callback."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torchmetrics import Metric

from lit_optim.callbacks.base import Callback, log_metrics, say, submodule
from lit_optim.errors import require
from lit_optim.hardware.compiler import compiled_so_far
from lit_optim.hardware.graphs import Replayer, can_record

# With static shapes each new shape is a graph. torch stops compiling after 8 by default.
STATIC_GRAPH_LIMIT = 64


class Compile(Callback):
    """Compiles the model for training. Its classes and checkpoint keys stay as they are.

    Evaluation runs uncompiled, so it causes no recompilation. If the machine has no working
    compiler, one line says so and training goes on without.

    Under `compile/`, whenever something has compiled: `seconds`, `graphs` and `recompilations`
    (graphs added after the first compiled batch).

    Args:
        modules: Names of the submodules or methods to compile. By default, the LightningModule's
            `forward` and each child that has parameters. Naming a block that is called many times
            compiles far sooner than naming the whole.
        devices: Compile only on these kinds of device, such as `["cuda"]`. By default, on any.
        start_step: Run uncompiled until this optimizer step, to see a first rate without a wait.
        mode: As in `torch.compile`.
        dynamic: As in `torch.compile`.
        fullgraph: As in `torch.compile`.
        backend: As in `torch.compile`.
        replay: On an NVIDIA GPU, this submodule's forward and backward passes become one CUDA
            graph each, for each shape. Its Python code then no longer runs in training.
    """

    def __init__(
        self,
        modules: list[str] | None = None,
        devices: list[str] | None = None,
        start_step: int = 0,
        mode: str | None = None,
        dynamic: bool | None = None,
        fullgraph: bool = False,
        backend: str = "inductor",
        replay: str | None = None,
    ) -> None:
        modes = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
        require(mode in (None, *modes), f"Compile: mode must be one of {modes}, not {mode!r}.")
        for kind in devices or []:
            kinds = ["cpu", "cuda", "mps", "xpu"]
            require(kind in kinds, f"Compile: devices must be among {kinds}, not {kind!r}.")
        require(
            replay is None or mode not in ("reduce-overhead", "max-autotune"),
            f"Compile: mode {mode} makes CUDA graphs of its own. Leave out either it or replay.",
        )
        self.modules = modules
        self.replay = replay
        self.devices = devices
        self.start_step = start_step
        self.options: dict[str, Any] = {
            "mode": mode,
            "dynamic": dynamic,
            "fullgraph": fullgraph,
            "backend": backend,
        }
        self.seconds, self.graphs, self.recompilations = 0.0, 0, 0
        self._pending = False
        self._targets: list[tuple[nn.Module, str]] = []
        self._undo: contextlib.ExitStack | None = None

    def applies_to(self, device: torch.device) -> bool:
        return self.devices is None or device.type in self.devices

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds, self.graphs, self.recompilations = 0.0, 0, 0
        self._pending = self.applies_to(trainer.strategy.root_device)
        self._targets = list(self._find_targets(pl_module)) if self._pending else []
        if self.replay is not None:
            submodule(pl_module, self.replay, "Compile")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._pending and trainer.global_step >= self.start_step:
            say(trainer, "Compile: compiling. The next step can take a minute or more.")
            self._patch(pl_module, "log", torch.compiler.disable(pl_module.log))
            self._patch(pl_module, "log_dict", torch.compiler.disable(pl_module.log_dict))
            for module, name in self._targets:
                self._patch(module, name, self._compiled(trainer, getattr(module, name)))
            if self.replay is not None and can_record(pl_module.device):
                module = pl_module.get_submodule(self.replay)
                self._patch(module, "forward", _replayed(trainer, module))
            self._targets, self._pending = [], False
            self._checked = False
        if self._undo:
            self._before = compiled_so_far()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self._undo:
            return
        graphs, seconds = (a - b for a, b in zip(compiled_so_far(), self._before, strict=True))
        if graphs:
            self.recompilations += int(graphs) if self.graphs else 0
            self.graphs += int(graphs)
            self.seconds += seconds
            say(trainer, f"Compile: {graphs} new graphs in {seconds:.0f} s.")
            keys = ("seconds", "graphs", "recompilations")
            log_metrics(trainer, {f"compile/{key}": getattr(self, key) for key in keys})
        elif not self._checked:
            say(trainer, "Compile: no new graph. The step reuses earlier ones, or calls no target.")
        self._checked = True

    def on_train_end(self, *_: Any) -> None:
        self._restore()

    def on_exception(self, *_: Any) -> None:
        self._restore()

    def _find_targets(self, pl_module: LightningModule) -> Iterator[tuple[nn.Module, str]]:
        if self.modules is None:
            yield from ((each, "forward") for each in (pl_module, *_callable_children(pl_module)))
        for name in self.modules or []:
            path, _, last = name.rpartition(".")
            if inspect.ismethod(getattr(owner := submodule(pl_module, path, "Compile"), last, 0)):
                yield owner, last
            else:
                yield submodule(pl_module, name, "Compile"), "forward"

    def _compiled(self, trainer: Trainer, eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(_own_frame(eager), **self.options)
        # Left until the backward pass, a failure there would come too late to fall back.
        compiled = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)(compiled)
        if self.options["dynamic"] is False:
            compiled = torch._dynamo.config.patch(recompile_limit=STATIC_GRAPH_LIMIT)(compiled)

        @functools.wraps(eager)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not trainer.training:
                return eager(*args, **kwargs)
            try:
                return compiled(*args, **kwargs)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                cause = str(error.inner_exception).strip().partition("\n")[0]
                say(trainer, f"Compile: training uncompiled, because compilation failed: {cause}")
                self._restore()
                return eager(*args, **kwargs)

        return forward

    def _patch(self, module: nn.Module, name: str, replacement: Any) -> None:
        self._undo = self._undo or contextlib.ExitStack()
        self._undo.enter_context(mock.patch.object(module, name, replacement))

    def _restore(self) -> None:
        if self._undo:
            self._undo.close()
        self._undo = None


def _replayed(trainer: Trainer, module: nn.Module) -> Callable[..., Any]:
    inner, replayer = module.forward, Replayer(module)

    @torch.compiler.disable
    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return replayer(inner, *args, **kwargs) if trainer.training else inner(*args, **kwargs)

    return forward


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child)
        elif not isinstance(child, Metric) and next(child.parameters(), None) is not None:
            yield child


def _own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` in a code object of its own.

    The compiler skips frames from `torch.nn`, such as a bare Sequential's, and it keeps its graphs
    and their limit per code object.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
