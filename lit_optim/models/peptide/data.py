"""Spectra for the sequencer: simulated, or read from files."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal

from lit_optim.callbacks.base import say
from lit_optim.errors import require, require_positive
from lit_optim.models.peptide.digest import SHORTEST, digest
from lit_optim.models.peptide.realistic import RealisticSimulator
from lit_optim.models.peptide.simulator import CURRICULUM, Simulator, Stage
from lit_optim.models.peptide.spectra import Batch
from lit_optim.models.peptide.spectrum_set import SpectrumFile, SpectrumStream, load_file, select
from lit_optim.training.checkpoints import plain
from lit_optim.training.datamodule import SeededData
from lit_optim.training.loading import EvalLoader, TrainLoader, seeded_generator, shuffled_rows

# Evaluation sets are the same for every run, and no training batch is drawn from their streams.
EVALUATION_STREAMS = {"val": 0, "test": 1, "predict": 2}
REALISTIC_EPOCH = 10_000  # steps


class PeptideData(SeededData):
    """Each split is read from its path, or simulated if the run has no `train_path`.

    The residue table and the preprocessing are the model's, so that they travel with its weights.

    Args:
        batch_size: Spectra per batch, on each device.
        train_path: A labelled MGF file to train on.
        val_path: A labelled MGF file to validate on.
        test_path: A labelled MGF file to test on.
        predict_path: An MGF or mzML file to sequence.
        curriculum: Stages of simulation. By default, six stages from clean to noisy.
        eval_size: Spectra in each simulated evaluation set.
        num_workers: Processes that build training batches.
        simulator: `simple` follows the curriculum. `realistic` imitates an instrument.
        fasta_path: Proteins whose tryptic peptides the realistic simulator trains on.
    """

    def __init__(
        self,
        batch_size: int = 64,
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        predict_path: str | None = None,
        curriculum: list[Stage] | None = None,
        eval_size: int = 2000,
        num_workers: int = 0,
        simulator: Literal["simple", "realistic"] = "simple",
        fasta_path: str | None = None,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, eval_size=eval_size)
        require(num_workers >= 0, f"num_workers cannot be {num_workers}.")
        require(curriculum != [], "curriculum needs at least one stage.")
        self.realistic = simulator == "realistic"
        require(not (self.realistic and curriculum), "The realistic simulator has no curriculum.")
        require(self.realistic or not fasta_path, "fasta_path needs simulator: realistic.")
        self.save_hyperparameters()
        self.adopt_hyperparameters()
        self.stages = [Stage(**stage) for stage in plain(curriculum or CURRICULUM)]
        self.eval_size = eval_size
        self._files: dict[str, SpectrumFile] = {}

    def setup(self, stage: str) -> None:
        self._files = {}
        if stage == "fit" and self.paths["train"] and not self.paths["val"]:
            say(self._owner, "There is no val_path, so this run does not validate.")
            self._owner.limit_val_batches = 0

    def training_residues(self) -> set[str]:
        """The names of the residues in the training file, if there is one."""
        return set().union(*self._file("train").peptides) if self.paths["train"] else set()

    def train_dataloader(self) -> TrainLoader[Batch]:
        trainer, model = self._owner, self._model
        if self.paths["train"]:
            missing = sorted(self.training_residues() - model.table.tokens.keys())
            require(not missing, f"{self.paths['train']} has {missing}, which the model lacks.")
            rows = self._file("train").encode(model.table)
            make_batch = functools.partial(_file_batch, rows, self.batch_size, self.seed)
            epoch = math.ceil(len(rows.position) / (self.batch_size * trainer.world_size))
        elif self.realistic:
            simulator = self._realistic_simulator(training=True)
            make_batch = functools.partial(_realistic_batch, simulator, self.batch_size, self.seed)
            epoch = REALISTIC_EPOCH * trainer.accumulate_grad_batches
        else:
            longest = max(stage.max_length for stage in self.stages)
            require(
                longest <= model.max_length,
                f"The curriculum reaches {longest} residues; raise the model's max_length "
                f"from {model.max_length}.",
            )
            make_batch = functools.partial(
                _simulated_batch, self._simulator, self.stages, self.batch_size, self.seed
            )
            epoch = sum(stage.steps for stage in self.stages) * trainer.accumulate_grad_batches
        return self.train_loader(make_batch, epoch)

    def val_dataloader(self) -> list[EvalLoader[Batch]]:
        """The last stage's difficulty; then the first's, if it differs."""
        first, last = (
            dataclasses.replace(stage, steps=1, spectrum_loss=0)
            for stage in (self.stages[0], self.stages[-1])
        )
        stages = [last] if self.paths["val"] or self.realistic or first == last else [last, first]
        return [self._eval_loader("val", stage) for stage in stages]

    def predict_dataloader(self) -> Iterable[Batch]:
        if path := self.paths["predict"]:
            return SpectrumStream(path, self._model.preprocessing, self.batch_size, self._owner)
        return self._eval_loader("predict")

    @property
    def _simulator(self) -> Simulator:
        return Simulator(self._model.table, self._model.preprocessing)

    def _realistic_simulator(self, training: bool) -> RealisticSimulator:
        model, peptides = self._model, None
        require(model.max_length >= SHORTEST, f"max_length must be at least {SHORTEST}.")
        if training and (path := self.hparams["fasta_path"]):
            peptides = digest(path, model.max_length)
        return RealisticSimulator(model.table, model.preprocessing, model.max_length, peptides)

    def _file(self, split: str) -> SpectrumFile:
        if split not in self._files:
            self._files[split] = load_file(
                self.paths[split],
                self._model.preprocessing,
                table=self._model.table,
                max_length=self._model.max_length if split == "train" else math.inf,
            )
            say(self._owner, self._files[split].summary())
        return self._files[split]

    def _eval_loader(self, split: str, stage: Stage | None = None) -> EvalLoader[Batch]:
        if self.paths[split]:
            file = self._file(split)
            rows = file.encode(self._model.table)
            if lacking := sum(not self._model.can_spell(peptide) for peptide in file.peptides):
                say(
                    self._owner,
                    f"{lacking:,} of them are too long for this model, or have a residue that it "
                    "lacks. They count as wrong.",
                )
        else:
            require(
                not self.paths["train"],
                f"This model was trained on a file, so it needs a file here: set {split}_path.",
            )
            if split == "predict":
                say(self._owner, "There is no predict_path, so simulated spectra are sequenced.")
            simulate: Any = functools.partial(self._simulator, stage or self.stages[-1])
            if self.realistic:
                simulate = self._realistic_simulator(training=False)
            rows = simulate(self.eval_size, seeded_generator(EVALUATION_STREAMS[split]))
        make_batch = functools.partial(select, rows)
        return EvalLoader(self._owner, make_batch, len(rows.position), self.batch_size)


def _simulated_batch(
    simulator: Simulator, stages: list[Stage], size: int, seed: int, number: int, step: int
) -> Batch:
    ends = list(itertools.accumulate(stage.steps for stage in stages[:-1]))
    return simulator(stages[bisect.bisect(ends, step)], size, seeded_generator(seed, number))


def _realistic_batch(
    simulator: RealisticSimulator, size: int, seed: int, number: int, step: int
) -> Batch:
    return simulator(size, seeded_generator(seed, number))


def _file_batch(rows: Batch, size: int, seed: int, number: int, step: int) -> Batch:
    return select(rows, shuffled_rows(len(rows.position), seed, number * size, size))
