"""A multilayer perceptron that classifies the rows of a table."""

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 256):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        table = np.random.default_rng(0).normal(size=(200_000, 54))
        labels = (table[:, :7] * table[:, 7:14]).argmax(1)
        self.rows = TensorDataset(torch.tensor(table, dtype=torch.float32), torch.tensor(labels))

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=self.batch_size, shuffle=True)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = []
        for before, after in [(54, 512), (512, 256), (256, 128)]:
            layers += [nn.Linear(before, after), nn.BatchNorm1d(after), nn.ReLU(), nn.Dropout(0.2)]
        self.net = nn.Sequential(*layers, nn.Linear(128, 7))

    def training_step(self, batch, batch_idx):
        features, labels = batch
        logits = self.net(features)
        loss = F.cross_entropy(logits, labels)
        self.log("train_loss", loss, prog_bar=True)
        self.log("train_acc", (logits.argmax(1) == labels).float().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)
