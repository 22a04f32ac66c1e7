"""Fine-tuning a Hugging Face encoder to tell which of Python's help topics a paragraph is from."""

from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 16):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        rows = [
            (paragraph, label)
            for label, text in enumerate(topics.values())
            for paragraph in text.split("\n\n")
        ]
        texts, labels = zip(*rows, strict=True)
        tokens = AutoTokenizer.from_pretrained(NAME)(
            list(texts), padding="max_length", truncation=True, max_length=64, return_tensors="pt"
        )
        self.rows = TensorDataset(tokens.input_ids, tokens.attention_mask, torch.tensor(labels))

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=self.batch_size, shuffle=True)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(
            NAME, num_labels=len(topics)
        )
        self.model.train()

    def training_step(self, batch, batch_idx):
        ids, mask, labels = batch
        loss = self.model(input_ids=ids, attention_mask=mask, labels=labels).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-5)
