"""Small projects with a known answer. Trials import them in other processes."""

import os
import time

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        x = torch.randn(512, 16, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x.flip(1)), self.batch_size)


class Model(pl.LightningModule):
    """Sleeps stand in for work, so that what is faster does not depend on the machine."""

    def __init__(self, kind: str = "plain"):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        middle = nn.BatchNorm1d(64) if kind == "batchnorm" else nn.Dropout(0.2)
        self.net = nn.Sequential(nn.Linear(16, 64), middle, nn.Tanh(), nn.Linear(64, 16))

    def training_step(self, batch):
        x, y = batch
        half, small = torch.is_autocast_enabled("cpu"), len(x) < 32
        if self.kind == "unreliable":
            if half:
                os.abort()
            time.sleep(1000 * small)
            if self.trainer.optimizers[0].param_groups[0]["fused"]:
                torch.empty(2**60, dtype=torch.uint8)
        time.sleep(0.002 if (half or small) and self.kind != "stubborn" else 0.03)
        if self.kind == "contrastive":
            return F.cross_entropy(self.net(x) @ y.T, torch.arange(len(x)))
        if self.kind == "offset":  # bfloat16 steps by 4 near 1,000
            x = F.linear(x + 1000, torch.eye(16)) - 1000
        return F.mse_loss(self.net(x), y)

    def on_before_optimizer_step(self, optimizer):
        time.sleep(0.002 * (self.kind == "unreliable"))

    def on_train_epoch_end(self):
        torch.save(self.state_dict(), "samples.pt")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Demanding(pl.LightningModule):
    """A convolutional VAE that pops from its batch, asks its Trainer, and follows a plateau."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 2, 3, padding=1)

    def setup(self, stage):
        self.file = open(__file__, "rb", buffering=0)  # noqa: PTH123, SIM115

    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.0002)
        self.file.seek(index)
        return {"x": torch.tensor(list(self.file.read(32))).view(2, 4, 4) / 128}

    def train_dataloader(self):
        return DataLoader(self, 16)

    def training_step(self, batch):
        assert self.trainer.max_steps == 10 and self.trainer.checkpoint_callback
        mean = self.encode(x := batch.pop("x"))
        return F.mse_loss(self.decode(mean + 5 * torch.randn_like(mean)), x)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1e-4)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val"}}
