"""The latent-prompt LightningModule: loss, optimizer, evaluation and checkpoints."""

import functools
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_optim import internals
from lit_optim.callbacks.base import log_text, say
from lit_optim.callbacks.prediction_writer import PredictionWriter
from lit_optim.errors import require, require_positive
from lit_optim.hardware.device import compute_dtype
from lit_optim.models.latent_prompt import evaluation
from lit_optim.models.latent_prompt.batches import Batch, Split
from lit_optim.models.latent_prompt.evaluation import Outcome
from lit_optim.models.latent_prompt.frozen import FrozenEncoder, FrozenLM, pretrained
from lit_optim.models.latent_prompt.losses import losses
from lit_optim.models.latent_prompt.network import Adapter, ByteEncoder, StateEncoder
from lit_optim.models.latent_prompt.template import Template
from lit_optim.training import checkpoints
from lit_optim.training.batches import copied
from lit_optim.training.loading import seeded_generator
from lit_optim.training.optimizers import scheduled_adamw_and_muon
from lit_optim.training.precision import require_float32_inputs
from lit_optim.training.ranks import EQUAL_ON_ALL_RANKS, gather

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
NETWORK_SETTINGS = ("slots", "width", "heads", "depth", "anchor", "bos")
OPTIMIZER_SETTINGS = ("optimizer", "learning_rate", "weight_decay")
LAST_RATE_SHARE = 0.02
Prompts = tuple[list[Tensor], list[int]]  # each row's `(length, width)` embeddings and payload


class LatentPrompt(LightningModule):
    """Trains an encoder and adapters, so that frozen models answer from a few vectors.

    Args:
        models: Causal models from `transformers`, by hub id or folder.
        text_encoder: A frozen encoder whose token states are pooled, such as
            `sentence-transformers/all-MiniLM-L6-v2`. By default, one is trained on bytes.
        slots: Vectors in a latent.
        width: Channels of each, and of the byte encoder.
        heads: Attention heads of the encoder.
        depth: Layers of the byte encoder.
        max_bytes: The byte encoder reads no further. The question comes first.
        anchor: The text between the prompt and the answer.
        bos: Put a model's start token between the latent and the anchor.
        latent_bits: Evaluation rounds the latent's values to this many bits.
        distillation_weight: Of the teacher's loss. With 0, no teacher is run.
        optimizer: `muon` trains the byte encoder's layers with Muon, and the rest with AdamW.
        learning_rate: The peak, which a cosine takes down to 2%.
        weight_decay: Decoupled weight decay.
        warmup_steps: Length of a linear warm-up.
        checkpointing: Recompute each layer's activations, to save memory.
    """

    def __init__(
        self,
        models: list[str] | None = None,
        text_encoder: str | None = None,
        slots: int = 8,
        width: int = 256,
        heads: int = 8,
        depth: int = 6,
        max_bytes: int = 2048,
        anchor: str = "Answer:",
        bos: bool = False,
        latent_bits: Literal[16, 8, 6, 4] = 16,
        distillation_weight: float = 1.0,
        optimizer: Literal["adamw", "muon"] = "adamw",
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 0,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        require_positive(slots=slots, width=width, heads=heads, depth=depth, max_bytes=max_bytes)
        require_positive(learning_rate=learning_rate)
        require(width % (2 * heads) == 0, f"width {width} is no even multiple of {heads} heads.")
        require(models != [], "models needs at least one name.")
        require(bool(anchor.strip()), "anchor needs some text, such as 'Answer:'.")
        self.save_hyperparameters()
        self.hparams.update(checkpoints.plain({**self.hparams, "models": models or DEFAULT_MODELS}))
        for name in ("distillation_weight", "weight_decay", "warmup_steps"):
            require(self.hparams[name] >= 0, f"{name} cannot be {self.hparams[name]}.")
        sources = self.hparams["models"]
        names = [Path(source).name for source in sources]
        self.names = [f"{x}_{n}" if names.count(x) > 1 else x for n, x in enumerate(names, 1)]
        self.encoder = (
            StateEncoder(width, heads, slots, _width_of(self.hparams["text_encoder"]))
            if text_encoder
            else ByteEncoder(width, heads, slots, depth, checkpointing)
        )
        self.adapters: Any = nn.ModuleList(Adapter(width, slots, _width_of(x)) for x in sources)
        self.language_models: list[FrozenLM] = []
        self.templates: list[Template] = []
        self.text_encoder: FrozenEncoder | None = None

    def setup(self, stage: str) -> None:
        require_float32_inputs(self.trainer, "The trainable weights")
        self.load_frozen(self.trainer.strategy.root_device, compute_dtype(self.trainer.precision))

    def load_frozen(self, device: torch.device, dtype: torch.dtype) -> None:
        """They are held in the type of the matmuls, so no step casts them."""
        if any((x.device, x.dtype) == (device, dtype) for x in self.language_models):
            return
        settings = self.hparams
        self.language_models = [
            FrozenLM(name, device, dtype, settings["checkpointing"]) for name in settings["models"]
        ]
        if name := settings["text_encoder"]:
            self.text_encoder = FrozenEncoder(name, device, dtype)
        self.templates, self._anchors = [], []
        for model, adapter in zip(self.language_models, self.adapters, strict=True):
            limit = getattr(model.model.config.get_text_config(), "max_position_embeddings", None)
            template = Template(model.tokenizer, limit, settings["anchor"], settings["bos"])
            self.templates.append(template)
            self._anchors.append(model.embed(torch.tensor(template.after_latent, device=device)))
            if not adapter.embedding_rms:  # a checkpoint's own value stays
                adapter.embedding_rms.copy_(model.embedding_rms())

    def forward(self, batch: Batch) -> Tensor:
        """The latents, `(rows, slots, width)`."""
        return self.encoder(batch.text, batch.mask)

    def prompt(self, index: int, latent: Tensor) -> Tensor:
        """Model `index`'s input embeddings: the prefix, then the anchor."""
        anchor = self._anchors[index].expand(len(latent), -1, -1)
        return torch.cat([self.adapters[index](latent).to(anchor.dtype), anchor], 1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Averaged over the models."""
        latent, weight = self(batch), self.hparams["distillation_weight"]
        each = [
            losses(model, self.prompt(index, latent), batch.targets[index], weight)
            for index, model in enumerate(self.language_models)
        ]
        return {name: torch.stack([terms[name] for terms in each]).mean() for name in each[0]}

    def training_step(self, batch: Batch) -> Tensor:
        terms = self.losses(batch)
        values = {f"train/{name}": term.detach() for name, term in terms.items()}
        self.log_dict(values, batch_size=len(batch.rows))
        return terms["loss"]

    def configure_optimizers(self) -> Any:
        return scheduled_adamw_and_muon(self, LAST_RATE_SHARE)

    def on_validation_epoch_start(self) -> None:
        self._outcomes: dict[tuple[str, str], list[Outcome]] = defaultdict(list)

    def validation_step(self, batch: Batch) -> None:
        """Validation has the latent alone, and `test` every condition."""
        if not (rows := [row for row in batch.rows.tolist() if row >= 0]):
            return
        testing = self.trainer.testing
        split = self._split("test" if testing else "val")
        latents = {"latent": self(batch)}
        if testing:
            others = split.batch(_partners(len(split.examples))[rows])
            latents["other_latent"] = self(copied(others, self.device))
        for index, model in enumerate(self.language_models):
            conditions = {name: self._from_latent(index, x) for name, x in latents.items()}
            if testing:
                texts = self._from_text(index, split, rows)
                conditions = {"text": texts.pop("text"), **conditions, **texts}
            targets = [split.tokens[index][row].answer for row in rows]
            for condition, (prompts, sizes) in conditions.items():
                written = evaluation.answers(model, self.templates[index], prompts)
                forced = evaluation.likelihoods(model, prompts, targets)
                self._outcomes[self.names[index], condition] += [
                    Outcome(written[n], split.examples[row].answers, *forced[n], sizes[n])
                    for n, row in enumerate(rows)
                ]

    def on_validation_epoch_end(self) -> None:
        ranks = gather(self.trainer, self._outcomes)
        results = {
            key: evaluation.scores([x for rank in ranks for x in rank[key]]) for key in ranks[0]
        }
        split = "test" if self.trainer.testing else "val"
        values = {
            f"{split}/{name}": sum(results[x, "latent"][name] for x in self.names) / len(self.names)
            for name in ("exact_match", "f1", "nll")
        }
        self.log_dict(values, **EQUAL_ON_ALL_RANKS)
        self.results = results
        log_text(self.trainer, f"{split}/table", table := evaluation.table(results))
        if self.trainer.state.fn != "fit":
            say(self.trainer, table)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    def test_step(self, batch: Batch) -> None:
        self.validation_step(batch)

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        latent, examples = self(batch), self._split("predict").examples
        written = {
            name: evaluation.answers(model, self.templates[n], self._from_latent(n, latent)[0])
            for n, (name, model) in enumerate(zip(self.names, self.language_models, strict=True))
        }
        return [
            {"question": examples[row].question, "answers": {k: v[n] for k, v in written.items()}}
            for n, row in enumerate(batch.rows.tolist())
            if row >= 0
        ]

    def prediction_writer(self, path: str | None) -> PredictionWriter:
        return PredictionWriter(
            path, "", lambda row: f"{json.dumps(row, ensure_ascii=False)}\n", ".jsonl"
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.stamp(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.read_stamp(checkpoint)
        resuming = internals.is_fitting(self)
        names = (*NETWORK_SETTINGS, *(OPTIMIZER_SETTINGS if resuming else ()))
        checkpoints.require_unchanged(checkpoint, self, names)
        ours, stored = self.state_dict(), checkpoint["state_dict"]
        require(
            {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in stored.items()},
            f"The checkpoint was trained with {checkpoint['hyper_parameters']['models']} and "
            f"text_encoder={checkpoint['hyper_parameters']['text_encoder']}. Name the same.",
        )

    def _split(self, name: str) -> Split:
        return self.trainer.datamodule.split(name)  # type: ignore[attr-defined]

    def _from_latent(self, index: int, latent: Tensor) -> Prompts:
        latent, size = evaluation.transmitted(latent, self.hparams["latent_bits"])
        return list(self.prompt(index, latent)), [size] * len(latent)

    def _from_text(self, index: int, split: Split, rows: list[int]) -> dict[str, Prompts]:
        model, template = self.language_models[index], self.templates[index]
        tokens = [split.tokens[index][row] for row in rows]
        texts = {
            "text": [template.full_text(x) for x in tokens],
            "token_budget": [(x.question + x.context)[: self.hparams["slots"]] for x in tokens],
            "question_alone": [x.question for x in tokens],
        }
        conditions = {
            name: (
                [model.embed(torch.tensor(template.framed(x), device=model.device)) for x in text],
                [len(template.spell(x).encode()) for x in text],
            )
            for name, text in texts.items()
        }
        return conditions | {"anchor_alone": ([self._anchors[index]] * len(rows), [0] * len(rows))}


def _width_of(name: str) -> int:
    return pretrained("AutoConfig", name).get_text_config().hidden_size


@functools.lru_cache(maxsize=1)
def _partners(count: int) -> Tensor:
    """For each example another one, whatever batches they are in."""
    ring = torch.randperm(count, generator=seeded_generator(count))
    return ring.roll(1)[ring.argsort()]
