"""The sequencer's LightningModule: loss, optimizer, evaluation and checkpoint state."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_optim import internals
from lit_optim.callbacks.base import say, tensorboards
from lit_optim.callbacks.prediction_writer import PredictionWriter, tsv_line
from lit_optim.errors import import_extra, require, require_positive
from lit_optim.hardware.device import is_cpu
from lit_optim.models.peptide import figures
from lit_optim.models.peptide.decoding import Peptides, decode
from lit_optim.models.peptide.losses import StepWeighting, refinement_loss, spectrum_loss
from lit_optim.models.peptide.metrics import SequencingAccuracy
from lit_optim.models.peptide.network import INTENSITY_CHANNELS, RecursiveSequencer
from lit_optim.models.peptide.residues import STANDARD_RESIDUES, USUAL_RESIDUES, ResidueTable
from lit_optim.models.peptide.spectra import Batch, Preprocessing, Spectra
from lit_optim.training import checkpoints
from lit_optim.training.optimizers import adamw_and_muon, cosine_schedule
from lit_optim.training.precision import require_float32_inputs

NETWORK_SETTINGS = (
    "width", "heads", "hidden", "encoder_layers", "core_layers", "mass_gaps", "max_length",
)  # fmt: skip
OPTIMIZER_SETTINGS = ("optimizer", "learning_rate", "weight_decay")
GPU_SIZED_PASSES = 16
PICTURED_SPECTRA = 2
COLUMNS = ("index", "peptide", "score", "mass_error_ppm")


class Prediction(NamedTuple):
    position: int
    peptide: str
    score: float
    mass_error_ppm: float


def _cells(row: Prediction) -> tuple[Any, ...]:
    return row.position, row.peptide, f"{row.score:.6g}", f"{row.mass_error_ppm:.2f}"


class PeptideSequencer(LightningModule):
    """Reads a tandem mass spectrum and names its peptide.

    Args:
        width: Channels of the encoder and the core.
        heads: Attention heads.
        hidden: Channels of the feed-forward layers.
        encoder_layers: Layers that read the spectrum.
        core_layers: Layers of the core, which is applied again and again.
        supervision_steps: Refinements of the answer, each with its own loss.
        latent_steps: Passes over the spectrum before each refinement.
        dropout: On the residual branches.
        mass_gaps: Tell each peak which residue masses lie between it and other peaks.
        max_length: The most residues that the model can be trained on.
        residues: Changes to the standard residue table: a mass in Da adds an entry, such as
            `S[Phospho]: 166.998359`, and null removes one. The usual modifications that a training
            file has are added without asking.
        preprocessing: How raw peaks become the network's input.
        step_weighting: How the supervision steps' losses are weighted.
        optimizer: `muon` trains the layers' matrices with Muon, and the rest with AdamW.
        learning_rate: The peak of a linear warm-up, which a cosine takes down to 1%.
        weight_decay: Decoupled weight decay.
        warmup_steps: Length of the warm-up.
    """

    masses: Tensor

    def __init__(
        self,
        width: int = 256,
        heads: int = 4,
        hidden: int = 1024,
        encoder_layers: int = 2,
        core_layers: int = 2,
        supervision_steps: int = 8,
        latent_steps: int = 4,
        dropout: float = 0.1,
        mass_gaps: bool = False,
        max_length: int = 23,
        residues: dict[str, float | None] | None = None,
        preprocessing: Preprocessing | None = None,
        step_weighting: StepWeighting = "linear",
        optimizer: Literal["adamw", "muon"] = "adamw",
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 1000,
    ) -> None:
        super().__init__()
        require_positive(heads=heads, hidden=hidden, core_layers=core_layers)
        require_positive(supervision_steps=supervision_steps, latent_steps=latent_steps)
        require_positive(max_length=max_length, learning_rate=learning_rate)
        require(
            width > INTENSITY_CHANNELS and width % math.lcm(2, heads) == 0,
            f"width must be even, above {INTENSITY_CHANNELS} and a multiple of heads ({heads}), "
            f"not {width}.",
        )
        require(0 <= dropout < 1, f"dropout must be in [0, 1), not {dropout}.")
        self.save_hyperparameters()
        for name in ("encoder_layers", "weight_decay", "warmup_steps"):
            require(self.hparams[name] >= 0, f"{name} cannot be {self.hparams[name]}.")
        self.hparams.update(checkpoints.plain(self.hparams))
        self.max_length = max_length
        self.preprocessing = Preprocessing(**checkpoints.plain(preprocessing or {}))
        # Self-attention sees every slot, so evaluation uses as many as training last did.
        self.slots = max_length + 2
        self.accuracy = nn.ModuleList(SequencingAccuracy(supervision_steps) for _ in range(2))
        table = STANDARD_RESIDUES | (residues or {})
        self._build({name: mass for name, mass in table.items() if mass is not None})

    def _build(self, residues: Mapping[str, float]) -> None:
        self.table = ResidueTable(residues)
        self.register_buffer("masses", self.table.masses.clone(), persistent=False)
        names = (*NETWORK_SETTINGS, "supervision_steps", "latent_steps", "dropout")
        self.network = RecursiveSequencer(self.masses, **{key: self.hparams[key] for key in names})

    def add_residues(self, residues: Mapping[str, float]) -> None:
        """Extend the residue table, keeping what the network has learned."""
        learned = self.network.state_dict()
        self._build({**self.table.residues, **residues})
        for name, tensor in self.network.state_dict().items():
            tensor[tuple(slice(size) for size in learned[name].shape)] = learned[name]

    def can_spell(self, peptide: list[str]) -> bool:
        fits = len(peptide) <= (
            self.max_length if self.trainer.state.fn == "fit" else self.slots - 2
        )
        return fits and all(name in self.table.tokens for name in peptide)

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

    def forward(self, spectra: Spectra) -> Tensor:
        """Logits `(supervision steps, batch, slots, tokens)`."""
        return self.network(spectra, self.slots)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.network(batch.spectra, batch.targets.shape[1])
        loss = refinement_loss(logits, batch.targets, self.hparams["step_weighting"])
        losses = {"loss": loss, "cross_entropy": loss}
        if batch.spectrum_loss_weight:
            extra = spectrum_loss(logits[-1], batch.targets, batch.spectra, self.masses)
            losses |= {"loss": loss + batch.spectrum_loss_weight * extra, "spectrum_loss": extra}
        return losses

    def on_train_start(self) -> None:
        passes = self.network.supervision_steps * (self.network.latent_steps + 1)
        if passes >= GPU_SIZED_PASSES and is_cpu(self.device):
            say(
                self.trainer,
                "This recipe is sized for a GPU, and is running on the CPU. For a model in a few "
                "minutes: lit-optim fit --config peptide_quick",
            )

    def training_step(self, batch: Batch) -> Tensor:
        self.slots = batch.targets.shape[1]
        losses = self.losses(batch)
        values = {f"train/{name}": loss.detach() for name, loss in losses.items()}
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        values["train/learning_rate"] = torch.full((), rate, device=self.device)
        self.log_dict(values, batch_size=len(batch.targets))
        return losses["loss"]

    def configure_optimizers(self) -> Any:
        optimizer = adamw_and_muon(
            self,
            muon=self.hparams["optimizer"] == "muon",
            lr=self.hparams["learning_rate"],
            weight_decay=self.hparams["weight_decay"],
        )
        steps = self.trainer.estimated_stepping_batches
        return [optimizer], [cosine_schedule(optimizer, self.hparams["warmup_steps"], steps)]

    def sequence(self, spectra: Spectra) -> Peptides:
        """The peptides after each supervision step."""
        return decode(self(spectra), spectra.precursor_mass, self.table)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        peptides = self.sequence(batch.spectra)
        self._metric(dataloader_idx).update(peptides, batch)
        if batch_idx == dataloader_idx == 0:
            self._draw_spectra(batch, peptides)

    def on_validation_epoch_end(self) -> None:
        self._log_accuracy(0, "val")
        if self._metric(1).update_called:
            self._log_accuracy(1, "val_first_stage")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self._log_accuracy(0, "test")

    def predict_step(self, batch: Batch) -> list[Prediction]:
        tokens, scores, errors = (column[-1].tolist() for column in self.sequence(batch.spectra))
        rows = zip(
            batch.position.tolist(), map(self.table.spell, tokens), scores, errors, strict=True
        )
        return [Prediction(*row) for row in rows if row[0] >= 0]

    def prediction_writer(self, path: str | None) -> PredictionWriter:
        return PredictionWriter(path, tsv_line(COLUMNS), lambda row: tsv_line(_cells(row)))

    def _metric(self, index: int) -> Any:
        return self.accuracy[index]

    def _writers(self) -> list[Any]:
        return [] if self.trainer.sanity_checking else list(tensorboards(self.trainer))

    def _log_accuracy(self, index: int, split: str) -> None:
        scores = self._metric(index).compute()
        self._metric(index).reset()
        values = {f"{split}/mass_error_ppm": scores["mass_error_ppm"]}
        for name in ("token_acc", "seq_acc"):
            values[f"{split}/{name}"] = scores[name][-1]
            for step, score in enumerate(scores[name], 1):
                values[f"{split}_refinement/{name}_step_{step}"] = score
        self.log_dict(values, sync_dist=True, reduce_fx="max")  # already equal on all ranks
        for writer in self._writers() if index == 0 else []:
            curve = figures.refinement_curve(scores["token_acc"].cpu(), scores["seq_acc"].cpu())
            writer.add_figure(f"{split}/refinement", curve, internals.log_step(self.trainer), False)

    def _draw_spectra(self, batch: Batch, peptides: Peptides) -> None:
        split = "test" if self.trainer.testing else "val"
        for writer in self._writers():
            for row, mask in enumerate(batch.spectra.mask[:PICTURED_SPECTRA]):
                mz, intensity = (column[row, mask].cpu() for column in batch.spectra[:2])
                labels = (peptides.tokens[-1, row].cpu(), batch.targets[row].cpu())
                figure = figures.annotated_spectrum(mz, intensity, *labels, self.table)
                step = internals.log_step(self.trainer)
                writer.add_figure(f"{split}/spectrum_{row}", figure, step, False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.stamp(checkpoint, self, residues=self.table.residues, slots=self.slots)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.read_stamp(checkpoint)
        resuming = internals.is_fitting(self)
        names = (*NETWORK_SETTINGS, "residues", *(OPTIMIZER_SETTINGS if resuming else ()))
        checkpoints.require_unchanged(checkpoint, self, names)
        self.slots = stored["slots"]
        if list(stored["residues"].items()) != list(self.table.residues.items()):
            self._build(stored["residues"])
