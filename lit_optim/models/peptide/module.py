"""The recursive sequencer's LightningModule: its losses, and how it decodes."""

import math
from typing import Any, Literal

from torch import Tensor, nn

from lit_optim.callbacks.base import say
from lit_optim.errors import require, require_positive
from lit_optim.hardware.device import is_cpu
from lit_optim.models.peptide.base import Sequencer
from lit_optim.models.peptide.decoding import Peptides, decode, decode_to_mass
from lit_optim.models.peptide.losses import StepWeighting, refinement_loss, spectrum_loss
from lit_optim.models.peptide.network import INTENSITY_CHANNELS, RecursiveSequencer
from lit_optim.models.peptide.residues import STANDARD_RESIDUES
from lit_optim.models.peptide.spectra import Batch, Preprocessing, Spectra
from lit_optim.training import checkpoints

GPU_SIZED_PASSES = 16


class PeptideSequencer(Sequencer):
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
        pretrained: A checkpoint to fine-tune. It decides the network's sizes.
        beams: Partial peptides that decoding keeps for each spectrum.
        precursor_tolerance_ppm: How far a peptide's mass may be from the precursor's.
        isotope_errors: The precursor may be this many isotopes too heavy. By default, 0 or 1.
    """

    network_settings = (
        "width", "heads", "hidden", "encoder_layers", "core_layers", "mass_gaps", "max_length",
    )  # fmt: skip
    standard_residues = STANDARD_RESIDUES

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
        pretrained: str | None = None,
        beams: int = 32,
        precursor_tolerance_ppm: float = 50.0,
        isotope_errors: list[int] | None = None,
    ) -> None:
        super().__init__()
        require_positive(heads=heads, hidden=hidden, core_layers=core_layers)
        require_positive(supervision_steps=supervision_steps, latent_steps=latent_steps)
        require(
            width > INTENSITY_CHANNELS and width % math.lcm(2, heads) == 0,
            f"width must be even, above {INTENSITY_CHANNELS} and a multiple of heads ({heads}), "
            f"not {width}.",
        )
        require(0 <= dropout < 1, f"dropout must be in [0, 1), not {dropout}.")
        self.save_hyperparameters()
        require(encoder_layers >= 0, f"encoder_layers cannot be {encoder_layers}.")
        self.adopt_hyperparameters(drafts=supervision_steps)
        # Self-attention sees every slot, so evaluation uses as many as training last did.
        self.slots = self.max_length + 2

    def make_network(self) -> nn.Module:
        names = (*self.network_settings, "supervision_steps", "latent_steps", "dropout")
        return RecursiveSequencer(self.masses, **{key: self.hparams[key] for key in names})

    def longest_answer(self) -> int:
        return self.slots - 2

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
        return super().training_step(batch)

    def sequence(self, spectra: Spectra) -> Peptides:
        return self.attempts(spectra)[-1]

    def attempts(self, spectra: Spectra) -> list[Peptides]:
        """Each supervision step's likeliest tokens, and then the peptide that fits the mass."""
        logits, mass = self(spectra), spectra.precursor_mass
        answer = decode_to_mass(logits[-1], mass, self.table, self.tolerance, self.hparams["beams"])
        return [*(decode(step, mass, self.table) for step in logits), answer]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY]["slots"] = self.slots

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.slots = checkpoint[checkpoints.KEY]["slots"]
