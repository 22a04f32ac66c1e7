"""An LSTM that forecasts the next day of eight hourly series from the last four days."""

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

PAST, FUTURE, SERIES = 96, 24, 8


class Windows(Dataset):
    def __init__(self):
        hours = np.arange(20_000)[:, None]
        noise = np.random.default_rng(0).normal(0, 0.2, (len(hours), SERIES))
        self.values = np.sin(2 * np.pi * hours / 24 + np.arange(SERIES)) + noise

    def __len__(self):
        return len(self.values) - PAST - FUTURE

    def __getitem__(self, start):
        window = torch.tensor(self.values[start : start + PAST + FUTURE], dtype=torch.float32)
        return window[:PAST], window[PAST:, 0]


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 64):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(Windows(), batch_size=self.batch_size, shuffle=True)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(SERIES, 128, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(128, FUTURE)

    def forward(self, past):
        states, _ = self.lstm(past)
        return self.head(states[:, -1])

    def training_step(self, batch, batch_idx):
        past, future = batch
        loss = F.mse_loss(self(past), future)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)
