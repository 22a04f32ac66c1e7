"""Sharing the optimizer's state out among the ranks (ZeRO stage 1; Rajbhandari et al., 2020)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

BROADCAST_BYTES = 2**25


class ShardedDDP(DDPStrategy):
    """DDP, under which this package's models keep each parameter's optimizer state on one rank."""


class ShardedOptimizer(ZeroRedundancyOptimizer):
    """Takes over a composite optimizer, which then steps only this rank's parameters.

    Its checkpoints are those of the whole optimizer, so they resume on any number of ranks.
    """

    _all_state_dicts: list[dict[str, Any]]
    _param_to_index: dict[Any, int]
    _partition_parameters: Callable[[], list[list[dict[str, Any]]]]

    def __init__(self, whole: Any) -> None:
        def local(groups: list[dict[str, Any]]) -> Optimizer:
            whole.adopt(groups, self.state)
            return whole

        super().__init__(whole.param_groups, local)  # type: ignore[arg-type]

    def step(self, closure: Any = None, **options: Any) -> Any:
        """The closure runs first, since its hooks may change settings that the shard must get."""
        with torch.enable_grad():
            loss = closure() if closure else None
        super().step(**options)
        return loss

    def _sync_params(self) -> None:
        """ZeRO's own sends each parameter apart, which can take longer than the step."""
        for rank, groups in enumerate(self._partition_parameters()):
            if weights := [x.data for group in groups for x in group["params"]]:
                dist._broadcast_coalesced(self.process_group, weights, BROADCAST_BYTES, rank)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        self._all_state_dicts.clear()  # or rank zero would hold every shard until the next save
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """ZeRO's own moves step counts to the CPU, where fused AdamW cannot read them."""
        own = {
            self._param_to_index[x] for group in self.optim.param_groups for x in group["params"]
        }
        state = {index: value for index, value in state_dict["state"].items() if index in own}
        Optimizer.load_state_dict(self, state_dict | {"state": state})
        self.optim.adopt(self.optim.param_groups, self.state)
