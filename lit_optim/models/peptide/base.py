"""What both sequencers share: the residue table, the optimizer, evaluation and checkpoints."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_optim import internals
from lit_optim.callbacks.base import say, tensorboards
from lit_optim.callbacks.prediction_writer import PredictionWriter
from lit_optim.errors import import_extra, require, require_positive
from lit_optim.models.peptide import figures, matching, reports
from lit_optim.models.peptide.decoding import Peptides
from lit_optim.models.peptide.metrics import SequencingAccuracy
from lit_optim.models.peptide.reports import Prediction
from lit_optim.models.peptide.residues import USUAL_RESIDUES, ResidueTable
from lit_optim.models.peptide.search import Tolerance
from lit_optim.models.peptide.spectra import Batch, Preprocessing, Spectra
from lit_optim.training import checkpoints
from lit_optim.training.optimizers import scheduled_adamw_and_muon
from lit_optim.training.precision import require_float32_inputs
from lit_optim.training.ranks import EQUAL_ON_ALL_RANKS, gather

OPTIMIZER_SETTINGS = ("optimizer", "learning_rate", "weight_decay")
PICTURED_SPECTRA = 2


class Sequencer(LightningModule):
    network_settings: ClassVar[tuple[str, ...]]
    standard_residues: ClassVar[Mapping[str, float]]
    masses: Tensor
    network: Any

    def make_network(self) -> nn.Module:
        raise NotImplementedError

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def sequence(self, spectra: Spectra) -> Peptides:
        raise NotImplementedError

    def attempts(self, spectra: Spectra) -> list[Peptides]:
        """Any drafts, and then the answer."""
        return [self.sequence(spectra)]

    def adopt_hyperparameters(self, drafts: int = 0) -> None:
        """To be called after `save_hyperparameters`."""
        settings = self.hparams
        settings.update(checkpoints.plain(settings))
        positive = ("max_length", "learning_rate", "beams", "precursor_tolerance_ppm")
        require_positive(**{name: settings[name] for name in positive})
        for name in ("weight_decay", "warmup_steps"):
            require(settings[name] >= 0, f"{name} cannot be {settings[name]}.")
        require(settings["isotope_errors"] != [], "isotope_errors needs at least one, such as 0.")
        errors = sorted(set(settings["isotope_errors"] or (0, 1)))
        self.tolerance = Tolerance(settings["precursor_tolerance_ppm"], errors)
        self.accuracy: Any = nn.ModuleList(SequencingAccuracy(drafts + 1) for _ in range(2))
        self._matches: list[matching.Match] = []

        start = self._pretrained() if settings["pretrained"] else None
        self.preprocessing = Preprocessing(**settings["preprocessing"] or {})
        self.max_length: int = settings["max_length"]
        changes = settings["residues"] or {}
        table = {**(start[checkpoints.KEY]["residues"] if start else self.standard_residues)}
        if start:
            kept = [name for name, mass in changes.items() if mass is None and name in table]
            require(not kept, f"A pretrained model cannot lose the residues {kept}.")
            self._build(table)
            self.load_state_dict(start["state_dict"])
            self.add_residues({name: mass for name, mass in changes.items() if mass is not None})
        else:
            self._build(
                {name: mass for name, mass in (table | changes).items() if mass is not None}
            )

    @classmethod
    def restored(cls, checkpoint: dict[str, Any]) -> Self:
        """On the CPU, with a checkpoint's settings and weights."""
        model = cls(**checkpoints.settings(checkpoint["hyper_parameters"]))
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        return model

    def _pretrained(self) -> dict[str, Any]:
        path = self.hparams["pretrained"]
        start = checkpoints.load(path)
        stored = start["hyper_parameters"]
        require(
            "residues" in checkpoints.read_stamp(start) and {*self.network_settings} <= {*stored},
            f"{path} holds no {type(self).__name__}.",
        )
        self.hparams.update({name: stored[name] for name in self.network_settings})
        for name in ("preprocessing", "residues"):
            self.hparams[name] = (stored[name] or {}) | (self.hparams[name] or {}) or None
        self.hparams["pretrained"] = None  # our own checkpoints stand alone
        return start

    def _build(self, residues: Mapping[str, float]) -> None:
        self.table = ResidueTable(residues)
        self.register_buffer("masses", self.table.masses.clone(), persistent=False)
        self.network = self.make_network()

    def add_residues(self, residues: Mapping[str, float]) -> None:
        """Extend the residue table, keeping what the network has learned."""
        learned = self.network.state_dict()
        self._build({**self.table.residues, **residues})
        for name, tensor in self.network.state_dict().items():
            tensor[tuple(slice(size) for size in learned[name].shape)] = learned[name]

    def longest_answer(self) -> int:
        return self.max_length

    def can_spell(self, peptide: list[str]) -> bool:
        longest = self.max_length if self.trainer.state.fn == "fit" else self.longest_answer()
        return len(peptide) <= longest and all(name in self.table.tokens for name in peptide)

    def setup(self, stage: str) -> None:
        require_float32_inputs(self.trainer, "The sequencer's masses")
        if stage != "predict":
            import_extra("matplotlib", "peptide")  # fail now, not at the first validation
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if stage == "fit" and hasattr(data, "training_residues"):
            new = data.training_residues() - self.table.tokens.keys()
            if added := {name: mass for name, mass in USUAL_RESIDUES.items() if name in new}:
                say(self.trainer, f"Added to the residue table: {', '.join(added)}.")
                self.add_residues(added)

    def training_step(self, batch: Batch) -> Tensor:
        losses = self.losses(batch)
        values = {f"train/{name}": loss.detach() for name, loss in losses.items()}
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        values["train/learning_rate"] = torch.full((), rate, device=self.device)
        self.log_dict(values, batch_size=len(batch.targets))
        return losses["loss"]

    def configure_optimizers(self) -> Any:
        return scheduled_adamw_and_muon(self)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        attempts = self.attempts(batch.spectra)
        self.accuracy[dataloader_idx].update(
            Peptides(*map(torch.stack, zip(*attempts, strict=True))), batch
        )
        if dataloader_idx == 0:
            self._matches += matching.matches(attempts[-1], batch, self.table)
            if batch_idx == 0:
                self._draw_spectra(batch, attempts[-1])

    def on_validation_epoch_end(self) -> None:
        split = "test" if self.trainer.testing else "val"
        matches = [match for rank in gather(self.trainer, self._matches) for match in rank]
        self._matches = []
        values = {f"{split}/{name}": value for name, value in matching.scores(matches).items()}
        values |= self._accuracies(0, split)
        if self.accuracy[1].update_called:
            values |= self._accuracies(1, "val_first_stage")
        self.log_dict(values, **EQUAL_ON_ALL_RANKS)
        self._draw(
            f"{split}/precision_coverage", figures.coverage_curve, matching.precisions(matches)
        )

    on_test_epoch_end = on_validation_epoch_end

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch) -> list[Prediction]:
        return reports.predictions(self.sequence(batch.spectra), batch, self.table)

    def prediction_writer(self, path: str | None) -> PredictionWriter:
        return reports.Writer(path)

    def _accuracies(self, index: int, split: str) -> dict[str, Any]:
        scores = {k: torch.atleast_1d(v) for k, v in self.accuracy[index].compute().items()}
        self.accuracy[index].reset()
        values = {f"{split}/mass_error_ppm": scores["mass_error_ppm"][0]}
        for name in ("token_acc", "seq_acc"):
            values[f"{split}/{name}"] = scores[name][-1]
            for step, score in enumerate(scores[name][:-1], 1):
                values[f"{split}_refinement/{name}_step_{step}"] = score
        if index == 0 and len(scores["seq_acc"]) > 1:
            drafts = (scores[name][:-1].cpu() for name in ("token_acc", "seq_acc"))
            self._draw(f"{split}/refinement", figures.refinement_curve, *drafts)
        return values

    def _draw(self, tag: str, draw: Any, *arguments: Any) -> None:
        for writer in () if self.trainer.sanity_checking else tensorboards(self.trainer):
            writer.add_figure(tag, draw(*arguments), internals.log_step(self.trainer), False)

    def _draw_spectra(self, batch: Batch, peptides: Peptides) -> None:
        split = "test" if self.trainer.testing else "val"
        for row, mask in enumerate(batch.spectra.mask[:PICTURED_SPECTRA]):
            peaks = (column[row, mask].cpu() for column in batch.spectra[:2])
            labels = (peptides.tokens[row].cpu(), batch.targets[row].cpu())
            self._draw(
                f"{split}/spectrum_{row}", figures.annotated_spectrum, *peaks, *labels, self.table
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.stamp(checkpoint, self, residues=self.table.residues)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.read_stamp(checkpoint)
        require(
            {*self.network_settings} <= {*checkpoint["hyper_parameters"]},
            f"This checkpoint holds no {type(self).__name__}.",
        )
        resuming = internals.is_fitting(self)
        names = (*self.network_settings, "residues", *(OPTIMIZER_SETTINGS if resuming else ()))
        checkpoints.require_unchanged(checkpoint, self, names)
        if list(stored["residues"].items()) != list(self.table.residues.items()):
            self._build(stored["residues"])
