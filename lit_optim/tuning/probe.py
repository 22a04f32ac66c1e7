"""Losses and gradients on fixed batches and weights, and how far two sets of them lie apart."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_optim.hardware.randomness import set_random_state
from lit_optim.training.batches import copied
from lit_optim.training.precision import loss_scaler
from lit_optim.training.splitting import equal_parts
from lit_optim.trial.rerun import rerun

FLOAT16_LOSS_SCALE = 1024.0
SMALLEST_LOSS = 0.1  # a loss may pass through zero, so smaller ones are compared with this
NEGLIGIBLE_GRADIENT = 1e-6  # of the whole, as for a bias that a normalisation cancels


@dataclass
class Case:
    """What every trial computes. `steps` holds the arguments of `training_step`."""

    weights: dict[str, Any]
    steps: list[tuple[Any, ...]]
    random_state: dict[str, Any]
    global_step: int


@dataclass
class Outcome:
    losses: list[float]
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Deviation:
    """Relative errors. `worst` names the parameter that adds most to the gradient's."""

    loss: float
    gradient: float
    worst: str

    def __str__(self) -> str:
        return (
            f"loss off by {self.loss:.2%}, gradient by {self.gradient:.1%} (most in {self.worst})"
        )


def compute(trainer: Trainer, case: Case, parts: int = 1, exact: bool = False) -> Outcome:
    """With dropout off, as its masks depend on kernels and shapes.

    Args:
        parts: Cut each batch into so many, and accumulate.
        exact: Leave mixed precision out.
    """
    module, device = trainer.lightning_module, trainer.strategy.root_device
    names = {parameter: name for name, parameter in module.named_parameters()}
    scale = FLOAT16_LOSS_SCALE if loss_scaler(trainer) else 1.0
    outcome, losses = Outcome([], {}), []

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        losses.append(loss.detach().float().sum().item() / parts)
        module.backward(loss * (scale / parts), *args, **kwargs)

    def collect(optimizer: Optimizer) -> None:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if parameter.grad is not None:
                gradient = parameter.grad.to_dense().float().cpu() / scale
                name = names.get(parameter, "a parameter outside the module")
                name += "" if parameter in names else f" {tuple(parameter.shape)}"
                outcome.gradients[name] = outcome.gradients.get(name, 0) + gradient

    with contextlib.ExitStack() as stack:
        step = stack.enter_context(rerun(trainer, backward, collect))
        stack.enter_context(_without_dropout(module))
        for name in ("rand", "randn"):
            stack.enter_context(mock.patch.object(torch, f"{name}_like", _same_noise(name)))
        for name, value in (("global_step", case.global_step), ("current_epoch", 0)):
            stack.enter_context(mock.patch.object(type(trainer), name, value))
        if exact:
            plugin = trainer.precision_plugin
            stack.enter_context(
                mock.patch.object(plugin, "train_step_context", contextlib.nullcontext)
            )
        module.load_state_dict(case.weights)
        set_random_state(device, case.random_state)
        for batch, *rest in case.steps:
            for part in equal_parts(copied(batch, device), parts):
                step(part, *rest)
            outcome.losses += [sum(losses)] if parts > 1 else losses
            losses.clear()
        if module.automatic_optimization or not outcome.gradients:
            for optimizer in trainer.optimizers:
                collect(optimizer)
    return outcome


def deviation(actual: Outcome, expected: Outcome) -> Deviation:
    """The gradient's error is the larger of the whole vector's and the mean over its weights.

    Adam rescales each weight's gradient, so a layer with small gradients matters as much as any.
    """
    if actual.gradients.keys() != expected.gradients.keys() or len(actual.losses) != len(
        expected.losses
    ):
        return Deviation(torch.inf, torch.inf, "which parameters get a gradient")
    pairs = zip(actual.losses, expected.losses, strict=True)
    loss = _largest([abs(a - b) / max(abs(b), SMALLEST_LOSS) for a, b in pairs])
    names = list(expected.gradients)
    if not names:
        return Deviation(loss, 0.0, "no parameter")
    errors, norms, sizes = torch.tensor(
        [
            [(actual.gradients[name] - gradient).norm(), gradient.norm(), gradient.numel()]
            for name, gradient in expected.gradients.items()
        ],
        dtype=torch.float64,
    ).T
    total = norms.norm().clamp(min=1e-30)
    shares = (
        (errors / norms.clamp(min=NEGLIGIBLE_GRADIENT * total)).clamp(max=1) * sizes / sizes.sum()
    )
    whole = errors.norm() / total
    worst = (errors if whole > shares.sum() else shares).nan_to_num(torch.inf).argmax()
    return Deviation(loss, _largest([whole.item(), shares.sum().item()]), names[worst])


def dropout_rates(root: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each module's attributes that hold a rate above zero."""
    for module in root.modules():
        is_dropout = "drop" in type(module).__name__.lower()
        for name, value in vars(module).items():
            if (
                isinstance(value, float)
                and value
                and ("drop" in name or (is_dropout and name == "p"))
            ):
                yield module, name


def _same_noise(name: str) -> Callable[..., Tensor]:
    """torch fills a tensor in memory order, and draws differently for each dtype."""
    draw = getattr(torch, name)

    def like(input: Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
        return draw(input.shape, device=device or input.device).to(dtype or input.dtype)

    return like


def _largest(values: Sequence[float]) -> float:
    """NaN counts as infinite."""
    return torch.tensor([0.0, *values]).nan_to_num(torch.inf, torch.inf).max().item()


@contextlib.contextmanager
def _without_dropout(root: nn.Module) -> Iterator[None]:
    """Modules stay in training mode, which BatchNorm and many a loss depend on."""
    with contextlib.ExitStack() as stack:
        for module, name in list(dropout_rates(root)):
            stack.enter_context(mock.patch.object(module, name, 0.0))

        def dropout(input: Tensor, *_: Any, **__: Any) -> Tensor:
            return input

        stack.enter_context(mock.patch.object(nn.functional, "dropout", dropout))
        yield
