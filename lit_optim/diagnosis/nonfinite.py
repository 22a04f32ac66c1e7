"""Running a step again to find where its first NaN or infinity comes from."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_optim.hardware.randomness import set_random_state
from lit_optim.training.batches import named_tensors
from lit_optim.trial.rerun import rerun

OUTSIDE_MODULES = "training_step"


class RecordedStep(NamedTuple):
    """The arguments of one `training_step`, and the random state before it."""

    args: tuple[Any, ...]
    random_state: dict[str, Any]


class Cause(NamedTuple):
    """`module` is a name from `named_modules`, or `training_step` for the code around them."""

    module: str
    phase: str  # forward or backward
    detail: str

    def __str__(self) -> str:
        return f"first in {self.module}, in the {self.phase} pass ({self.detail})"


def find_cause(trainer: Trainer, steps: Sequence[RecordedStep]) -> Cause | None:
    """None if everything is finite this time. The model and the run are left as they were."""
    module, device = trainer.lightning_module, trainer.strategy.root_device
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        watch = _Watch(module, stack)
        step = stack.enter_context(rerun(trainer, watch.backward))
        for args, random_state in steps:
            set_random_state(device, random_state)
            watch.begin(args[0])
            step(*args)
            if watch.cause:
                break
    return watch.cause


class _Watch:
    def __init__(self, root: torch.nn.Module, stack: contextlib.ExitStack) -> None:
        self.cause: Cause | None = None
        self._inside = [OUTSIDE_MODULES]
        self._claimed: set[Any] = set()
        for name, module in root.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave, with_kwargs=True))

    def begin(self, batch: Any) -> None:
        self._first_bad: Cause | None = None
        self._bad_batch = _is_bad(batch)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        # Masks and missing labels make harmless NaNs, so the forward pass is blamed by its loss.
        if not self.cause and not loss.isfinite().all():
            outside = "the batch holds" if self._bad_batch else "no module gave"
            detail = f"the loss is {loss.item()}; {outside} non-finite values"
            self.cause = self._first_bad or Cause(OUTSIDE_MODULES, "forward", detail)
        self._claim(loss)
        loss.backward(*args, **kwargs)

    def _enter(self, name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._claim((args, kwargs))
        self._inside.append(name)

    def _leave(self, name: str, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        self._claim(output)
        self._inside.pop()
        if not self._first_bad and _is_bad(output):
            detail = type(module).__name__
            if _is_bad(list(module.parameters(recurse=False))):
                detail += "; its weights are not finite"
            elif _is_bad((args, kwargs), masks=True):
                origin = "the batch" if self._bad_batch else f"code in {self._inside[-1]}"
                detail += f"; its input, from {origin}, was not finite"
            self._first_bad = Cause(name, "forward", detail)

    def _claim(self, values: Any) -> None:
        """Graph nodes that nobody has claimed yet were made by the module that is running."""
        nodes = [tensor.grad_fn for _, tensor in named_tensors(values)]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._claimed and node.next_functions:
                self._claimed.add(node)
                node.register_hook(functools.partial(self._check, self._inside[-1], node.name()))
                nodes += [parent for parent, _ in node.next_functions]

    def _check(self, name: str, operation: str, gradients: Iterable[Any], _: Any) -> None:
        if not self.cause and _is_bad(list(gradients), masks=True):
            self.cause = self._first_bad or Cause(name, "backward", operation)


def _is_bad(values: Any, masks: bool = False) -> bool:
    """Minus infinity is how scores are masked, so it counts only if `masks` says so."""
    tensors = [t for _, t in named_tensors(values) if t.is_floating_point() and not t.is_sparse]
    return any((~t.isfinite() if masks else t.isnan() | t.isposinf()).any() for t in tensors)
