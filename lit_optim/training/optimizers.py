"""Optimizers and schedules."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_optim.hardware.device import has_fast_bfloat16
from lit_optim.namespaces import kinds


class CompositeOptimizer(Optimizer):
    """Several optimizers as one, so that the Trainer keeps accumulation and clipping.

    The parts share this object's parameter groups and state, so schedulers and checkpoints see an
    ordinary optimizer.
    """

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts = list(parts)
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.adopt(self.param_groups, self.state)

    def adopt(self, param_groups: list[dict[str, Any]], state: Any) -> None:
        self.param_groups, self.state, groups = param_groups, state, iter(param_groups)
        for part in self.parts:
            part.param_groups = [next(groups) for _ in part.param_groups]
            part.state = state

    def for_trainer(self, trainer: Trainer) -> Optimizer:
        """Itself, or under `ShardedDDP` its sharded form."""
        if "ShardedDDP" not in kinds(trainer.strategy):
            return self
        from lit_optim.training.sharding import ShardedOptimizer  # slow to import

        return ShardedOptimizer(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.adopt(self.param_groups, self.state)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, with all matrices of one shape orthogonalised in one batch.

    It works in float32 where bfloat16 would be emulated.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._update(parameters, group)
        return loss

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        momenta = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        direction = torch.stack(momenta)
        if group["nesterov"]:
            direction = torch.stack(gradients).lerp_(direction, group["momentum"])
        update = _orthogonalize(direction, group).to(
            direction.dtype, memory_format=torch.contiguous_format
        )

        rows, columns = parameters[0].shape
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        else:
            scale = math.sqrt(max(1, rows / columns))
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, update.unbind(), alpha=-group["lr"] * scale)


def _orthogonalize(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """Newton-Schulz iteration on `(count, rows, columns)`."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT, group).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    x = x.to(torch.bfloat16 if has_fast_bfloat16(x.device) else torch.float32).contiguous()
    a, b, c = group["ns_coefficients"]
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def adamw_and_muon(model: nn.Module, muon: bool, **settings: Any) -> CompositeOptimizer:
    """Fused AdamW. With `muon`, the matrices under any `layers` get Muon at a matching rate."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        for_muon = muon and ".layers." in name and parameter.ndim == 2
        (matrices if for_muon else others).append(parameter)
    parts: list[Any] = [torch.optim.AdamW(others, fused=True, **settings)]
    if matrices:
        parts.append(Muon(matrices, adjust_lr_fn="match_rms_adamw", **settings))
    return CompositeOptimizer(parts)


def cosine_schedule(
    optimizer: Optimizer, warmup_steps: int, total_steps: float, floor: float = 0.01
) -> Any:
    """`warmup_cosine`, as `configure_optimizers` returns it."""
    # A checkpoint stores nothing of a lambda, so a resumed run may have another length.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: warmup_cosine(step, warmup_steps, total_steps, floor)
    )
    return {"scheduler": scheduler, "interval": "step"}


def scheduled_adamw_and_muon(model: LightningModule, floor: float = 0.01) -> Any:
    """For `configure_optimizers`, from four of the model's hyperparameters."""
    settings, steps = model.hparams, model.trainer.estimated_stepping_batches
    rates = {"lr": settings["learning_rate"], "weight_decay": settings["weight_decay"]}
    optimizer = adamw_and_muon(model, settings["optimizer"] == "muon", **rates).for_trainer(
        model.trainer
    )
    return [optimizer], [cosine_schedule(optimizer, settings["warmup_steps"], steps, floor)]


def warmup_cosine(step: int, warmup_steps: int, total_steps: float, floor: float = 0.01) -> float:
    """The learning rate's factor: a linear rise, then a cosine from 1 down to `floor`."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
