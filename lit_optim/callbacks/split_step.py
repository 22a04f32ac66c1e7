"""One batch's step, done in smaller parts for as long as memory runs out."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from lit_optim.hardware import memory
from lit_optim.internals import Step, batch_value
from lit_optim.training.batches import versions, with_own_containers
from lit_optim.training.ranks import without_collectives
from lit_optim.training.splitting import CannotSplit, join
from lit_optim.trial.snapshot import Snapshot


class Accumulations:
    """Tells which gradients a backward pass had added to when it failed."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._parameters = list(module.parameters())
        self._hooks: dict[int, Any] = {}
        self._empty: list[Tensor] = []
        self._added: list[Tensor] = []

    def begin(self) -> None:
        self._added.clear()
        self._empty = []
        for parameter in self._parameters:
            if parameter.grad is None:
                self._empty.append(parameter)
            elif id(parameter) not in self._hooks and parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(self._added.append)
                self._hooks[id(parameter)] = hook

    @contextlib.contextmanager
    def not_twice(self) -> Iterator[None]:
        """New gradients are dropped. One that was added to earlier ones stays, and is complete."""
        for parameter in self._empty:
            parameter.grad = None
        with contextlib.ExitStack() as hooks:
            for parameter in self._added:
                if parameter.grad is not None:
                    hooks.enter_context(parameter.register_hook(torch.zeros_like))
            yield

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()


class SplitStep:
    """`parts` counts the pieces that the batch took.

    The module's `self.log` must be routed to `log`. Each value is logged once for the whole batch,
    which also keeps the ranks' collectives in step.
    """

    def __init__(
        self,
        trainer: Trainer,
        step: Step,
        split: Callable[[Any, int | None], list[tuple[Any, int]]],
        accumulations: Accumulations,
    ) -> None:
        self.trainer = trainer
        self.step = step
        self.split = split
        self.accumulations = accumulations
        self.parts = 1
        model = trainer.strategy.model
        self._ddp = model if isinstance(model, DistributedDataParallel) else None
        self._zero_grad = step.zero_grad
        self._logged: set[str] = set()
        self._calls: list[tuple[Any, ...]] = []  # to `log`, from the part that is running
        self._held: dict[str, list[tuple[Any, ...]]] = defaultdict(list)

    def log(
        self, inner: Callable[..., None], hook: str, name: str, value: Any, **options: Any
    ) -> None:
        if self.parts == 1:
            self._logged.add(name)
            inner(hook, name, value, **options)
        elif name not in self._logged:
            shown = batch_value(value) if isinstance(value, Metric) else None
            self._calls.append((name, value, shown, options, inner, hook))

    def run(
        self,
        batch: Any,
        size: int | None,
        share: float = 1.0,
        last: bool = True,
        counted: bool = False,
    ) -> Any:
        """The outputs for `batch`, which is `share` of the whole.

        It is `counted` if its forward pass has run before, and only its gradients are missing.
        """
        outputs, forward_done = None, False
        unchanged, before = with_own_containers(batch), versions(batch)
        try:
            with self._ddp.no_sync() if self._ddp and not last else contextlib.nullcontext():
                outputs, forward_done = self._forward(batch, share, last, counted), True
                self._backward(outputs, share)
            return outputs if self.parts == 1 else _detached(outputs)
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            if forward_done and last and self._ddp and self._ddp.require_backward_grad_sync:
                raise CannotSplit("the ranks were already exchanging its gradients") from error
            try:
                if versions(unchanged) != before:
                    raise CannotSplit("the step had already changed its batch in place")
                pieces = self.split(unchanged, size)
                if len(pieces) < 2:
                    raise CannotSplit("a single sample does not fit")
            except CannotSplit as reason:
                raise reason from error

        # Out here the error has gone, and with it the failed pass's activations.
        outputs = _detached(outputs)
        memory.release(self.trainer.strategy.root_device)
        self.parts += len(pieces) - 1
        if self._ddp:  # the failed pass has shared the buffers
            self._ddp.require_forward_param_sync = False
        shares = [rows / sum(rows for _, rows in pieces) for _, rows in pieces]
        with contextlib.ExitStack() as stack:
            if forward_done:  # metrics and running statistics have seen these samples
                stack.enter_context(Snapshot(self.trainer.lightning_module, parameters=False))
                stack.enter_context(self.accumulations.not_twice())
            results = [
                self.run(
                    piece, rows, share * part, last and n == len(pieces), counted or forward_done
                )
                for n, ((piece, rows), part) in enumerate(zip(pieces, shares, strict=True), 1)
            ]
        return outputs if forward_done else join(results, shares)

    def _forward(self, batch: Any, share: float, last: bool, counted: bool) -> Any:
        if self.parts == 1:
            return self.step.forward(batch)
        self._calls = []
        with without_collectives(self.trainer, _refuse):
            outputs = self.step.forward(batch)
        for name, *call in [] if counted else self._calls:
            self._held[name].append((share, *call))
        while last and self._held:
            name = next(iter(self._held))
            _log_once(name, self._held.pop(name))
        return outputs

    def _backward(self, outputs: Any, share: float) -> None:
        zero_grad, self._zero_grad = self._zero_grad, None
        if zero_grad:
            zero_grad()
        if self.step.backward and (loss := outputs["loss"]) is not None:
            self.accumulations.begin()
            self.step.backward(loss if share == 1 else loss * share)


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise CannotSplit(f"the step calls {name}, which the other ranks would not repeat")


def _detached(outputs: Any) -> Any:
    return apply_to_collection(outputs, Tensor, Tensor.detach, allow_frozen=True)


def _log_once(name: str, calls: list[tuple[Any, ...]]) -> None:
    shares, values, shown, options, logs, hooks = zip(*calls, strict=True)
    value, merged = values[-1], dict(options[-1])
    if isinstance(value, Metric):
        batch_value(value, join(shown, shares))
    else:
        reduction = getattr(merged["reduce_fx"], "__name__", merged["reduce_fx"]).lower()
        if reduction in ("sum", "max", "min"):
            value = getattr(torch.stack(values), reduction)()
        else:
            value = join([value.float() for value in values], shares)
    if merged["batch_size"] is not None:
        merged["batch_size"] = sum(option["batch_size"] for option in options)
    logs[-1](hooks[-1], name, value, **merged)
