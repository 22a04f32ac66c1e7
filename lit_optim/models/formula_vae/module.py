"""The formula VAE's LightningModule: training passes, evaluation, optimizer and checkpoints."""

from types import SimpleNamespace
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_optim import internals
from lit_optim.callbacks.base import log_metrics, log_text, say, tensorboards
from lit_optim.callbacks.decoding_task import DecodingTask
from lit_optim.callbacks.prediction_writer import PredictionWriter, tsv_line
from lit_optim.errors import import_extra, require, require_positive
from lit_optim.generation.api import generate
from lit_optim.hardware.device import sharing_casts
from lit_optim.hardware.memory import release
from lit_optim.metrics.exact_match import SequenceExactMatch
from lit_optim.models.formula_vae import formulas, losses, reinforce, reports
from lit_optim.models.formula_vae.batches import Batch, Featurizer
from lit_optim.models.formula_vae.decoder import Decoder, Memory
from lit_optim.models.formula_vae.encoder import Encoder
from lit_optim.models.formula_vae.formulas import END, SLOTS, START
from lit_optim.nn.transformer import KeysValues
from lit_optim.training import checkpoints
from lit_optim.training.batches import IGNORED_LABEL
from lit_optim.training.frozen import Teacher
from lit_optim.training.optimizers import adamw_and_muon, cosine_schedule
from lit_optim.training.precision import require_float32_inputs
from lit_optim.training.ranks import EQUAL_ON_ALL_RANKS

NETWORK_SETTINGS = ("width", "depth", "heads", "latent", "ordered")
OPTIMIZER_SETTINGS = ("optimizer", "learning_rate", "restart_epochs")
WEIGHT_DECAY, WARMUP_STEPS, LOWEST_RATE_SHARE = 0.01, 100, 0.01
PROGRESS = ("teacher_forcing", "best_exact_match", "_epoch_counts")
SHOWN_FORMULAS = 8
NO_VAE = "This checkpoint holds no formula VAE."


class FormulaVAE(LightningModule):
    """Encodes a composition and its Tc, and spells the formula from the latent vector.

    Args:
        width: Channels of the decoder. The encoder's sizes scale with it.
        depth: Layers of the decoder.
        heads: Its attention heads.
        latent: Dimensions of the latent vector.
        ordered: The encoder also sees each element's place and its amount as written, in
            3 * width more latent dimensions. Without it, order and scale must be guessed.
        dropout: In the encoder, and on the decoder's residual branches.
        scheduled_sampling: Keep each true input token with a probability of 1 minus the last
            epoch's training exact match, and else feed the model's own prediction.
        reinforce_weight: 0 turns REINFORCE off. Rewards reach 100, so it should be small.
        reinforce_from: REINFORCE starts once validation's exact match has reached this.
        optimizer: `muon` trains the decoder layers' matrices with Muon, and the rest with AdamW.
        learning_rate: The peak of a cosine that falls to 1% of it.
        restart_epochs: The cosine's first period; each later one is twice as long. With null, it
            warms up and then falls once, over the whole run.
        checkpointing: Recompute each decoder layer's activations, to save memory.
        teacher: A formula VAE's checkpoint to distil. Its element data and scaling are adopted.
        distillation_weight: Of the teacher's loss, which is added to the others.
    """

    def __init__(
        self,
        width: int = 512,
        depth: int = 12,
        heads: int = 8,
        latent: int = 2048,
        ordered: bool = False,
        dropout: float = 0.1,
        scheduled_sampling: bool = True,
        reinforce_weight: float = 0.001,
        reinforce_from: float = 0.4,
        optimizer: Literal["adamw", "muon"] = "adamw",
        learning_rate: float = 1e-4,
        restart_epochs: int | None = 100,
        checkpointing: bool = False,
        teacher: str | None = None,
        distillation_weight: float = 1.0,
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth, heads=heads, latent=latent)
        require_positive(learning_rate=learning_rate, restart_epochs=restart_epochs)
        require(
            width % 32 == 0 == width % heads,
            f"width must be a multiple of 32 and of heads ({heads}), not {width}.",
        )
        require(0 <= dropout < 1, f"dropout must be in [0, 1), not {dropout}.")
        require(reinforce_weight >= 0, f"reinforce_weight cannot be {reinforce_weight}.")
        require(0 <= reinforce_from <= 1, f"reinforce_from is a share, not {reinforce_from}.")
        require(distillation_weight >= 0, f"distillation_weight cannot be {distillation_weight}.")
        self.save_hyperparameters()
        self.hparams.update(checkpoints.plain(self.hparams))
        self._teacher: Teacher[FormulaVAE] | None = None
        self.featurizer = Featurizer()
        self.encoder = Encoder(width // 4, latent, dropout, ordered)
        self.memory = Memory(width, latent, ordered)
        self.decoder = Decoder(width, depth, heads, checkpointing)
        tables = {part.weight for part in self.modules() if isinstance(part, nn.Embedding)}
        for weight in self.parameters():
            if weight.ndim == 2 and weight not in tables:
                nn.init.xavier_uniform_(weight)
        self.latent_size = latent + ordered * SLOTS * width // 4
        self.tokenizer = SimpleNamespace(decode=formulas.decode)
        self.exact_match = SequenceExactMatch(END)
        self.teacher_forcing, self.best_exact_match = 1.0, 0.0
        self.compositions = torch.zeros(0, dtype=torch.long)  # those that it was trained on
        self._epoch_counts = torch.zeros(2)  # exact formulas, and all

    @classmethod
    def restored(cls, checkpoint: dict[str, Any]) -> Self:
        """On the CPU, with a checkpoint's weights."""
        require("compositions" in checkpoints.read_stamp(checkpoint), NO_VAE)
        model = cls(**{name: checkpoint["hyper_parameters"][name] for name in NETWORK_SETTINGS})
        model.on_load_checkpoint(checkpoint)
        model.load_state_dict(checkpoint["state_dict"])
        return model

    def setup(self, stage: str) -> None:
        require_float32_inputs(self.trainer, "Amounts")
        if stage != "predict":
            import_extra("matplotlib", "formula")  # fail now, not at the first validation
        if stage == "fit":
            samples = self.trainer.datamodule.samples("train")  # type: ignore[attr-defined]
            if path := self.hparams["teacher"]:
                teacher = FormulaVAE.restored(checkpoints.load(path)).eval().requires_grad_(False)
                self.featurizer.load_state_dict(teacher.featurizer.state_dict())
                self._remember(teacher.compositions)
                self._teacher = Teacher(teacher.to(self.trainer.strategy.root_device))
            if not len(self.compositions):  # a checkpoint that is being resumed overwrites this
                self.featurizer.fit(samples)
            self._remember(torch.tensor([x.formula.composition() for x in samples]))

    def encode(self, batch: Batch) -> Tensor:
        """The latent vectors' means."""
        return self.encoder(batch.elements, batch.amounts, batch.numbers)[0]

    def remembered(self, z: Tensor) -> Tensor:
        """The decoder's memory, `(formulas, vectors, width)`."""
        return self.memory(z, self.encoder.rebuild(z))

    def spell(self, memory: Tensor, **options: Any) -> Tensor:
        """Tokens through END, and then -100. The options are those of `lit_optim.generate`."""
        context = {"memory": memory.detach()}
        return generate(
            self.decoder, _starts(memory), context=context, pad_token=IGNORED_LABEL, **options
        )

    def passes(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """The loss and its terms, and the supervised pass's logits."""
        mean, log_variance = self.encoder(batch.elements, batch.amounts, batch.numbers)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp() if self.training else mean
        rebuilt = self.encoder.rebuild(z)
        memory = self.memory(z, rebuilt)
        projected = self.decoder.project(memory)

        inputs = self._mixed(shifted(batch.labels), projected)
        samples = self.sample(memory) if self.training and self.reinforcing else None
        with sharing_casts(z.device):
            if self.training:
                logits = self.decoder.logits(inputs, projected, self.hparams["dropout"])
            else:  # these batches are not grouped by length
                logits = self.decoder.logits(inputs, projected, real=batch.labels >= 0)
            if samples is not None:
                rescored = self.decoder.logits(shifted(samples), projected, real=samples >= 0)

        terms = losses.number_losses(rebuilt, mean, log_variance, batch)
        terms["tokens"] = losses.token_losses(logits, batch)
        if self._teacher and self.training:
            teacher = self._teacher.model
            taught = teacher.decoder(inputs, teacher.remembered(teacher.encode(batch)))
            terms["distillation"] = losses.teacher_losses(logits, taught, batch)
        real = batch.line >= 0
        terms = {name: (x * real).sum() / real.sum().clamp(min=1) for name, x in terms.items()}
        terms["loss"] = losses.weighted(terms, self.current_epoch)
        terms["loss"] += self.hparams["distillation_weight"] * terms.get("distillation", 0)
        if samples is not None:
            terms |= reinforce.policy_terms(rescored, samples, batch.labels)
            terms["loss"] = terms["loss"] + self.hparams["reinforce_weight"] * terms["reinforce"]
        return terms, logits

    @torch.no_grad()
    def _mixed(self, inputs: Tensor, projected: list[KeysValues]) -> Tensor:
        """Scheduled sampling's first pass."""
        if not (self.training and self.hparams["scheduled_sampling"] and self.teacher_forcing < 1):
            return inputs
        predicted = shifted(self.decoder.logits(inputs, projected).argmax(-1))
        kept = torch.rand(inputs.shape, device=inputs.device) < self.teacher_forcing
        return inputs.where(kept, predicted)

    def sample(self, memory: Tensor) -> Tensor:
        seed = int(torch.randint(2**62, (), device="cpu"))  # so that seeding covers the samples
        options = {"num_samples": reinforce.SAMPLES, "temperature": reinforce.TEMPERATURE}
        return self.spell(memory, seed=seed, **options)

    @property
    def reinforcing(self) -> bool:
        due = self.best_exact_match >= self.hparams["reinforce_from"]
        return due and self.hparams["reinforce_weight"] > 0

    def on_train_start(self) -> None:
        self._epoch_counts = self._epoch_counts.to(self.device)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx == 0 and self._epoch_counts[1]:  # resumed from an epoch's last step
            self._close_epoch()
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.zero_grad()  # Lightning would hold the old gradients through the forward pass

    def training_step(self, batch: Batch) -> Tensor:
        terms, logits = self.passes(batch)
        exact = ((logits.argmax(-1) == batch.labels) | (batch.labels < 0)).all(1)
        self._epoch_counts += torch.stack([exact, torch.ones_like(exact)]).sum(1)
        values = {f"train/{name}": value.detach() for name, value in terms.items()}
        self.log_dict(values, batch_size=len(exact))
        return terms["loss"]

    def on_train_batch_end(self, *_: Any) -> None:
        if self.trainer.is_last_batch:
            self._close_epoch()

    def _close_epoch(self) -> None:
        """Set the next epoch's teacher-forcing ratio."""
        exact, seen = self.trainer.strategy.reduce(self._epoch_counts, reduce_op="sum").tolist()
        self._epoch_counts = torch.zeros_like(self._epoch_counts)
        share, ratio = exact / max(1, seen), self.teacher_forcing
        log_metrics(self.trainer, {"train/exact_match": share, "train/teacher_forcing": ratio})
        self.teacher_forcing = 1 - share if self.hparams["scheduled_sampling"] else 1.0

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Without dropout, one parallel pass is exact for the same formulas as decoding is."""
        terms, logits = self.passes(batch)
        self.exact_match.update(logits, batch.labels)
        rows = (batch.line >= 0).sum()
        self._loss_sums += torch.stack([terms["loss"] * rows, rows])
        if batch_idx == 0 and not self.trainer.sanity_checking:
            self._show(batch)

    def on_validation_epoch_start(self) -> None:
        release(self.device)  # decoding needs larger blocks than training has left
        self._loss_sums = torch.zeros(2, device=self.device)

    def on_validation_epoch_end(self) -> None:
        total, rows = self.trainer.strategy.reduce(self._loss_sums, reduce_op="sum")
        exact = self.exact_match.compute()["exact_match"]
        self.exact_match.reset()
        self.log_dict({"val/loss": total / rows, "val/exact_match": exact}, **EQUAL_ON_ALL_RANKS)
        if internals.is_fitting(self) and not self.trainer.sanity_checking:
            before = self.reinforcing
            self.best_exact_match = max(self.best_exact_match, float(exact))
            if self.reinforcing and not before:
                say(self.trainer, f"Exact match is {exact:.0%}, so REINFORCE starts.")

    def test_step(self, batch: Batch) -> None:
        self.exact_match.update(self.spell(self.remembered(self.encode(batch))), batch.labels)

    def on_test_epoch_end(self) -> None:
        scores = self.exact_match.compute()
        self.exact_match.reset()
        self.log_dict({f"test/ar_{k}": v for k, v in scores.items()}, **EQUAL_ON_ALL_RANKS)

    def predict_step(self, batch: Batch) -> list[reports.Prediction]:
        z = self.encode(batch)
        return reports.predictions(batch, z, self.spell(self.remembered(z)))

    def prediction_writer(self, path: str | None) -> PredictionWriter:
        header = tsv_line(reports.columns(self.latent_size))
        return PredictionWriter(path, header, lambda row: tsv_line(reports.cells(row)))

    def configure_optimizers(self) -> Any:
        muon, rate = self.hparams["optimizer"] == "muon", self.hparams["learning_rate"]
        optimizer = adamw_and_muon(self, muon, lr=rate, weight_decay=WEIGHT_DECAY).for_trainer(
            self.trainer
        )
        if (period := self.hparams["restart_epochs"]) is None:
            steps = self.trainer.estimated_stepping_batches
            return [optimizer], [cosine_schedule(optimizer, WARMUP_STEPS, steps)]
        restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts
        return [optimizer], [restarts(optimizer, period, 2, LOWEST_RATE_SHARE * rate)]

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """The encoder's large gradients must not shrink the decoder's."""
        if gradient_clip_val and gradient_clip_algorithm != "value":
            decoding = [*self.memory.parameters(), *self.decoder.parameters()]
            for weights in (self.encoder.parameters(), decoding):
                nn.utils.clip_grad_norm_(weights, gradient_clip_val)
        else:
            super().configure_gradient_clipping(
                optimizer, gradient_clip_val, gradient_clip_algorithm
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = {name: getattr(self, name) for name in PROGRESS}
        checkpoints.stamp(checkpoint, self, compositions=self.compositions, **state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.read_stamp(checkpoint)
        require("compositions" in stored, NO_VAE)
        names = (*NETWORK_SETTINGS, *(OPTIMIZER_SETTINGS if internals.is_fitting(self) else ()))
        checkpoints.require_unchanged(checkpoint, self, names)
        self._remember(stored["compositions"])
        for name in PROGRESS:
            setattr(self, name, stored[name])

    def _show(self, batch: Batch) -> None:
        for board in tensorboards(self.trainer):
            z, tc = self.encode(batch), self.featurizer.kelvin(batch.numbers[:, 0])
            figure = reports.latent_map(z.cpu(), tc.cpu())
            board.add_figure("val/latent_space", figure, internals.log_step(self.trainer), False)
            written = self.spell(self.remembered(z[:SHOWN_FORMULAS]))
            lines = (f"{x.formula} -> {x.written}" for x in reports.predictions(batch, z, written))
            log_text(self.trainer, "val/reconstructions", "\n".join(lines))

    def _remember(self, compositions: Tensor) -> None:
        self.compositions = torch.cat([self.compositions, compositions.cpu()]).unique()


def decoding_task(module: FormulaVAE, batch: Batch) -> DecodingTask:
    """The `task` for TrueARExactMatch and KVCacheEval."""
    memory = module.remembered(module.encode(batch))
    return DecodingTask(module.decoder, _starts(memory), batch.labels, context={"memory": memory})


def _starts(memory: Tensor) -> Tensor:
    return torch.full((len(memory), 1), START, device=memory.device)


def shifted(sequences: Tensor) -> Tensor:
    """What precedes each token. Padding becomes PAD, which is 0."""
    return F.pad(sequences[:, :-1].clamp(min=0), (1, 0), value=START)
