"""What the models' DataModules share."""

import os
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer

from lit_optim.training.checkpoints import plain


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

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]
