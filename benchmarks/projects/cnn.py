"""An image classifier that decodes and augments JPEG files as it trains."""

import random
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance
from torch import nn
from torch.utils.data import DataLoader, Dataset

FOLDER = Path(tempfile.gettempdir()) / "lit_optim_benchmark_images"


class Photos(Dataset):
    def __init__(self):
        self.files = sorted(FOLDER.glob("*.jpg"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        left, top = random.randint(0, 64), random.randint(0, 32)
        image = image.rotate(random.uniform(-15, 15), Image.BILINEAR)
        image = image.crop((left, top, left + 224, top + 192)).resize((64, 64))
        image = ImageEnhance.Brightness(image).enhance(random.uniform(0.8, 1.2))
        pixels = torch.tensor(np.array(image) / 255, dtype=torch.float32).permute(2, 0, 1)
        return (pixels - 0.5) / 0.25, int(self.files[index].stem) % 10


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size

    def prepare_data(self):
        FOLDER.mkdir(exist_ok=True)
        for index in range(2000):
            if not (file := FOLDER / f"{index}.jpg").exists():
                pattern = np.random.default_rng(index % 10).integers(0, 128, (24, 32, 3))
                noise = np.random.default_rng(index).integers(0, 128, (24, 32, 3))
                Image.fromarray((pattern + noise).astype(np.uint8)).resize((320, 240)).save(file)

    def train_dataloader(self):
        return DataLoader(Photos(), batch_size=self.batch_size, shuffle=True)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = []
        for before, after in [(3, 32), (32, 64), (64, 128)]:
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
            layers += [nn.ReLU(), nn.MaxPool2d(2)]
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Sequential(
            nn.Flatten(), nn.Linear(128 * 8 * 8, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10)
        )

    def forward(self, images):
        return self.classifier(self.features(images))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)
