"""What the callbacks that generate during validation share."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from lit_optim.callbacks.base import Callback
from lit_optim.callbacks.decoding_task import DecodingTask, TaskMaker, find_model, usual_task
from lit_optim.errors import require_positive
from lit_optim.generation.api import ready_to_decode
from lit_optim.hardware.device import HOST
from lit_optim.training.batches import copied, count_batch, named_tensors


class DecodingCallback(Callback):
    """Keeps the first rows of the first validation loader, so that each evaluation is on the same.

    The first validation of a run is evaluated, so that a monitor always finds its key.
    """

    def __init__(
        self, task: TaskMaker | None, tokenizer: Any, max_samples: int, every_n_validations: int
    ) -> None:
        require_positive(max_samples=max_samples, every_n_validations=every_n_validations)
        self.task = task
        self.tokenizer = tokenizer
        self.max_samples = max_samples
        self.every_n_validations = every_n_validations
        self._batches: list[Any] = []
        self._validations = self._rows = 0

    def evaluate(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        raise NotImplementedError

    def setup(self, *_: Any, **__: Any) -> None:
        self._batches, self._validations, self._rows = [], 0, 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.task is None:
            find_model(pl_module, type(self).__name__)  # fail now, not at the first validation

    def on_validation_batch_start(
        self, trainer: Trainer, _: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        first = not (trainer.sanity_checking or self._validations or dataloader_idx)
        if first and self._rows < self._share(trainer):
            self._batches.append(copied(batch, HOST))
            self._rows += count_batch(named_tensors(batch)).samples or 1

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self._validations += 1
        if (self._validations - 1) % self.every_n_validations == 0:
            with ready_to_decode(pl_module):
                values = self.evaluate(trainer, pl_module)
            # Through the module, so that `Trainer.validate` returns them.
            pl_module.log_dict(values, sync_dist=True)

    def _share(self, trainer: Trainer) -> int:
        """This rank's number of rows. A DistributedSampler's repeats come after them."""
        loaders = trainer.val_dataloaders
        if isinstance(loaders, dict):
            loaders = list(loaders.values())
        loader = loaders[0] if isinstance(loaders, list | tuple) else loaders
        total, sampler = self.max_samples, getattr(loader, "sampler", None)
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", sampler)
        if isinstance(sampler, DistributedSampler) and getattr(loader, "batch_sampler", None):
            total = min(total, len(sampler.dataset))  # type: ignore[arg-type]
        return math.ceil((total - trainer.global_rank) / trainer.world_size)

    def _tasks(self, trainer: Trainer, module: LightningModule) -> Iterator[DecodingTask]:
        left, name = self._share(trainer), type(self).__name__
        model = None if self.task else find_model(module, name)
        for kept in self._batches:
            if left <= 0:
                return
            batch = copied(kept, trainer.strategy.root_device)
            with self._precision(trainer):
                task = self.task(module, batch) if self.task else usual_task(model, batch, name)
            yield task if len(task) <= left else task[:left]
            left -= len(task)

    def _precision(self, trainer: Trainer) -> contextlib.AbstractContextManager[Any]:
        return trainer.precision_plugin.val_step_context()

    def _tokenizer(self, trainer: Trainer) -> Any:
        owners = (self, trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
        found = (getattr(owner, "tokenizer", None) for owner in owners)
        return next((tokenizer for tokenizer in found if hasattr(tokenizer, "decode")), None)

    def _text(self, trainer: Trainer, tokens: Tensor) -> str:
        if tokens.is_floating_point():
            return f"({len(tokens)} embeddings)"
        tokenizer = self._tokenizer(trainer)
        return str(tokens.tolist() if tokenizer is None else tokenizer.decode(tokens.tolist()))
