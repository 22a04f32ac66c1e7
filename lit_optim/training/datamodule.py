"""What the models' DataModules share."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from lit_optim import internals
from lit_optim.errors import InputError
from lit_optim.training.checkpoints import plain, settings
from lit_optim.training.loading import TrainLoader


class ModelData(LightningDataModule):
    """Data whose batches depend on the model that the Trainer holds."""

    @property
    def _owner(self) -> Trainer:
        assert self.trainer is not None, f"{type(self).__name__}'s loaders are made by a Trainer"
        return self.trainer

    @property
    def _model(self) -> Any:
        return self._owner.lightning_module


class SeededData(ModelData):
    """Its order comes from `seed_everything`, or from the checkpoint that a run resumes."""

    def adopt_hyperparameters(self) -> None:
        """To be called after `save_hyperparameters`."""
        self.hparams.update(plain(self.hparams))
        self.batch_size: int = self.hparams["batch_size"]
        self.paths = {
            split: self.hparams[f"{split}_path"] for split in ("train", "val", "test", "predict")
        }
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self._resumed = 0, 0

    def state_dict(self) -> dict[str, Any]:
        """`done` counts one rank's batches, and `used` those of all ranks."""
        done = internals.batches_done(self._owner)
        return {
            "seed": self.seed,
            "used": self._first + done * self._owner.world_size,
            "done": done,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]
        self._resumed = state_dict.get("used", 0), state_dict.get("done", 0)

    def val_dataloader(self) -> Iterable[Any]:
        return self._eval_loader("val")

    def test_dataloader(self) -> Iterable[Any]:
        return self._eval_loader("test")

    def predict_dataloader(self) -> Iterable[Any]:
        return self._eval_loader("predict")

    def _eval_loader(self, split: str) -> Iterable[Any]:
        raise NotImplementedError

    @property
    def _first(self) -> int:
        """With another number of ranks, a run still goes on at the first batch that it lacks."""
        used, done = self._resumed
        return used - done * self._owner.world_size

    def train_loader[BatchT](
        self, make_batch: Callable[[int, int], BatchT], epoch_batches: int, **options: Any
    ) -> TrainLoader[BatchT]:
        workers = self.hparams.get("num_workers", 0)
        return TrainLoader(
            self._owner, make_batch, epoch_batches, workers, first=self._first, **options
        )


def held_out_batches(
    model: LightningModule, kind: type[ModelData], checkpoint: dict[str, Any], val_path: str | None
) -> Any:
    """The validation loader of a checkpoint's run, or that of another file."""
    stored = settings(checkpoint.get("datamodule_hyper_parameters", {}))
    data = kind(**stored | ({"val_path": val_path} if val_path else {}))
    data.trainer = model.trainer = Trainer(
        accelerator="cpu", devices=1, logger=False, enable_checkpointing=False
    )
    data.trainer.strategy.connect(model)
    try:
        data.setup("validate")
        return data.val_dataloader()
    except InputError as error:
        raise InputError(f"{error} Name data for the comparison with --val_path.") from error
