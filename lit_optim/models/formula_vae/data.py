"""The formula VAE's DataModule."""

import functools
import math
from pathlib import Path

from lit_optim.callbacks.base import say
from lit_optim.errors import require, require_positive
from lit_optim.models.formula_vae import synthetic, table
from lit_optim.models.formula_vae.batches import Batch, Sample, select
from lit_optim.training.datamodule import SeededData
from lit_optim.training.loading import EvalLoader, GroupedRows, TrainLoader

HELD_OUT = ("val", "test")
BUCKETS = 10  # one for each held-out split


class FormulaData(SeededData):
    """Tables of formula and Tc, or synthetic doped families if there is no `train_path`.

    A held-out split that has no file of its own takes a tenth of the training file's compositions.
    A composition's digest decides, so neither the seed nor the order of the rows matters.

    Args:
        batch_size: Formulas per training batch, on each device.
        train_path: A CSV or TSV file with the columns `formula` and `Tc`.
        val_path: Likewise. Its compositions are not trained on.
        test_path: Likewise.
        predict_path: Formulas to reconstruct, with or without Tc. By default, the test split.
        eval_batch_size: Formulas per batch in all but training.
    """

    def __init__(
        self,
        batch_size: int = 16,
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        predict_path: str | None = None,
        eval_batch_size: int = 128,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, eval_batch_size=eval_batch_size)
        self.save_hyperparameters()
        self.adopt_hyperparameters()
        self._read: dict[str, list[Sample]] = {}
        self._batches: dict[str, Batch] = {}

    def setup(self, stage: str) -> None:
        self._batches = {}

    def samples(self, split: str) -> list[Sample]:
        """A held-out split has the first row of each of its compositions."""
        if split == "predict":
            return self._source(split) if self.paths[split] else self.samples("test")
        if split == "train":
            held = {x.formula.composition() for name in HELD_OUT for x in self._held_out(name)}
            found = [x for x in self._source(split) if x.formula.composition() not in held]
        else:
            found = self._held_out(split)
        require(
            bool(found),
            f"{self.paths['train']} has too few compositions to leave any for the {split} split. "
            "Add some, or set val_path and test_path to files of other formulas.",
        )
        return found

    def train_dataloader(self) -> TrainLoader[Batch]:
        whole = self._whole("train")
        lengths = (whole.labels >= 0).sum(1)
        rows = GroupedRows(lengths, self.seed, self.batch_size)
        epoch = math.ceil(len(lengths) / (self.batch_size * self._owner.world_size))
        return self.train_loader(
            lambda number, _: select(whole, rows(number)), epoch, keep_epochs=True
        )

    def _held_out(self, split: str) -> list[Sample]:
        own = bool(self.paths[split])
        first = {x.formula.composition(): x for x in self._source(split if own else "train")[::-1]}
        for other in (name for name in HELD_OUT if self.paths[name] and not own):
            for sample in self._source(other):
                first.pop(sample.formula.composition(), None)
        # In the digests' order, any leading part is a fair sample.
        return [
            first[key] for key in sorted(first) if own or key % BUCKETS == HELD_OUT.index(split)
        ]

    def _source(self, split: str) -> list[Sample]:
        if split not in self._read:
            self._read[split] = self._read_file(split) if self.paths[split] else self._generate()
        return self._read[split]

    def _generate(self) -> list[Sample]:
        if self.trainer:
            say(self.trainer, "There is no train_path, so the formulas and their Tc are synthetic.")
        return synthetic.doped_families()

    def _read_file(self, split: str) -> list[Sample]:
        found = table.read(self.paths[split], needs_tc=split != "predict")
        if self.trainer:
            say(self.trainer, found.summary())
            listing = Path(str(self.trainer.log_dir), f"{split}_rows.txt")
            if found.notes and self.trainer.is_global_zero and self.trainer.state.fn:
                listing.parent.mkdir(parents=True, exist_ok=True)
                listing.write_text(f"{found.summary()}\n\n{found.listing()}", encoding="utf-8")
                say(self.trainer, f"These rows are listed in {listing}.")
        return found.samples

    def _whole(self, split: str) -> Batch:
        if split not in self._batches:
            model, samples = self._model, self.samples(split)
            if split == "test":  # rows that are decoded together should end together
                samples.sort(key=lambda x: len(x.formula.tokens()))
            self._batches[split] = model.featurizer(samples)
            if split in HELD_OUT:
                trained = set(model.compositions.tolist())
                if seen := sum(x.formula.composition() in trained for x in samples):
                    say(self._owner, f"The model was trained on {seen:,} of these compositions.")
        return self._batches[split]

    def _eval_loader(self, split: str) -> EvalLoader[Batch]:
        whole, size = self._whole(split), self.hparams["eval_batch_size"]
        return EvalLoader(self._owner, functools.partial(select, whole), len(whole.line), size)
