"""The GPT's LightningModule: loss, bits per byte, optimizer and checkpoints."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_optim import internals
from lit_optim.errors import require, require_positive
from lit_optim.generation.cache import KVCache
from lit_optim.hardware.device import compute_dtype
from lit_optim.models.gpt import tokenizer as tokenizers
from lit_optim.models.gpt.batches import Batch
from lit_optim.models.gpt.loss import HeadLoss, divergence
from lit_optim.models.gpt.network import Classic, Modern, Shape, Transformer
from lit_optim.models.gpt.tokenizer import SMALLEST_VOCABULARY, Special, Tokenizer
from lit_optim.training import checkpoints
from lit_optim.training.frozen import Teacher
from lit_optim.training.optimizers import CompositeOptimizer, Muon
from lit_optim.training.ranks import EQUAL_ON_ALL_RANKS

NETWORK_SETTINGS = ("architecture", *Shape._fields)
OPTIMIZER_SETTINGS = ("optimizer", "rate_scale")
# nanochat's settings. The two tables' rates are for a width of 768.
EMBEDDING_RATE, HEAD_RATE, MUON_RATE, TUNED_WIDTH = 0.2, 0.004, 0.02, 768
FIRST_MOMENTUM, LAST_MOMENTUM, MOMENTUM_STEPS = 0.85, 0.95, 300
ADAMW_RATE = 1e-4


class GPT(LightningModule):
    """Logs `train/loss` and `val/loss` in nats per supervised token, and `val/bpb`, bits per byte.

    Args:
        depth: The number of blocks.
        width: By default, 64 times the depth.
        heads: By default, the fewest that divide the width into even sizes of at most 128.
        kv_heads: Key and value heads, by default as many as `heads`.
        vocab_size: With the 9 special tokens.
        context: The most tokens that the model reads.
        architecture: See `network.py`.
        tokenizer: A `tokenizer.json`, its folder, or a name on the Hugging Face hub. By default,
            one is trained on the training text.
        pretrained: A checkpoint to fine-tune. It decides all of the above.
        optimizer: `muon` is Muon for the blocks' matrices and AdamW for the rest. `adamw` is AdamW
            at 1e-4 for all.
        rate_scale: Multiplies every learning rate.
        decay_share: The rates fall linearly to zero over this last share of the run.
        checkpointing: Recompute each block's activations, to save memory.
        teacher: A GPT's checkpoint to distil. It decides the tokenizer, `vocab_size` and `context`.
        distillation_weight: The teacher's share of the loss. The text's own tokens have the rest.
    """

    def __init__(
        self,
        depth: int = 20,
        width: int | None = None,
        heads: int | None = None,
        kv_heads: int | None = None,
        vocab_size: int = 65_536,
        context: int = 2048,
        architecture: Literal["modern", "classic"] = "modern",
        tokenizer: str | None = None,
        pretrained: str | None = None,
        optimizer: Literal["muon", "adamw"] = "muon",
        rate_scale: float = 1.0,
        decay_share: float = 0.2,
        checkpointing: bool = False,
        teacher: str | None = None,
        distillation_weight: float = 0.7,
    ) -> None:
        super().__init__()
        require_positive(rate_scale=rate_scale)
        require(0 <= decay_share <= 1, f"decay_share must be from 0 to 1, not {decay_share}.")
        require(
            0 <= distillation_weight <= 1, f"distillation_weight cannot be {distillation_weight}."
        )
        require(
            not (teacher and tokenizer), "A student has its teacher's tokenizer; give no other."
        )
        self.save_hyperparameters()
        self.hparams.update(checkpoints.plain(self.hparams))
        start = checkpoints.load(str(pretrained)) if pretrained else None
        if start:
            require(checkpoints.model_in(start) == "gpt", f"{pretrained} holds no GPT.")
            stored = {name: start["hyper_parameters"][name] for name in NETWORK_SETTINGS}
            self.hparams.update(stored, pretrained=None)  # our own checkpoints stand alone
        self.tokenizer: Tokenizer | None = None
        self._teacher: Teacher[Transformer] | None = None
        self._build()
        if start:
            self.restore(start)

    def _build(self) -> None:
        shape = complete_shape(**{name: self.hparams[name] for name in Shape._fields})
        self.hparams.update(shape._asdict())
        self.network = {"modern": Modern, "classic": Classic}[self.hparams["architecture"]](shape)
        self.network.checkpointing = self.hparams["checkpointing"]
        last_ids = range(shape.vocab_size - len(Special), shape.vocab_size)
        self.stop_tokens = [last_ids[Special.BOS], last_ids[Special.ASSISTANT_END]]
        self.context_limit, self.replayable = shape.context, True
        self.loss = HeadLoss(self.network.cap)

    @classmethod
    def restored(cls, checkpoint: dict[str, Any]) -> Self:
        """On the CPU, with a checkpoint's weights and tokenizer."""
        require(checkpoints.model_in(checkpoint) == "gpt", "This checkpoint holds no GPT.")
        with torch.device("meta"):
            model = cls(**{name: checkpoint["hyper_parameters"][name] for name in NETWORK_SETTINGS})
        model.to_empty(device="cpu").restore(checkpoint)
        return model

    def setup(self, stage: str) -> None:
        """The teacher is needed only for training, so a student's checkpoint stands alone."""
        if stage != "fit" or not self.hparams["teacher"] or self._teacher:
            return
        teacher = GPT.restored(checkpoints.load(self.hparams["teacher"])).requires_grad_(False)
        assert teacher.tokenizer is not None
        if self.tokenizer is not None:
            require(
                self.tokenizer.definition == teacher.tokenizer.definition
                and self.hparams["vocab_size"] == teacher.hparams["vocab_size"],
                "The pretrained student and its teacher have different tokenizers.",
            )
        else:
            self._take_sizes(teacher.hparams)
        self.tokenizer = self.tokenizer or teacher.tokenizer
        device, dtype = self.trainer.strategy.root_device, compute_dtype(self.trainer.precision)
        self._teacher = Teacher(teacher.network.to(device, dtype).eval())

    def _take_sizes(self, settings: Mapping[str, Any]) -> None:
        """Those that a teacher decides."""
        sizes = {name: settings[name] for name in ("vocab_size", "context")}
        if any(self.hparams[name] != size for name, size in sizes.items()):
            self.hparams.update(sizes)
            self._build()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Take a checkpoint's weights and tokenizer."""
        self._restore_tokenizer(checkpoint)
        self.load_state_dict(checkpoint["state_dict"])

    def load_tokenizer(self) -> Tokenizer | None:
        if self.tokenizer is None and (name := self.hparams["tokenizer"]):
            self.tokenizer = Tokenizer(tokenizers.load(name), self.network.shape.vocab_size)
        return self.tokenizer

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits `(rows, length, vocabulary)`."""
        return self.network(tokens)

    def next_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self.network.logits(self.network.cached_hidden(tokens, cache)[:, -1])

    def last_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self.network.logits(self.network.cached_hidden(tokens, cache))

    def nats(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The supervised targets, the loss of each, and the sum."""
        hidden, targets = _supervised(self.network, batch)
        nats, total = self.loss(hidden, self.network.head.weight, targets)
        return targets, nats, total

    def training_step(self, batch: Batch) -> Tensor:
        """Averaged over a step's batches and ranks, this is the mean over its supervised tokens."""
        hidden, targets = _supervised(self.network, batch)
        total = self.loss(hidden, self.network.head.weight, targets)[1]
        terms = {"train/loss": total}
        if self._teacher:
            teacher = self._teacher.model
            states = _supervised(teacher, batch)[0]
            terms["train/distillation"] = divergence(self.network, hidden, teacher, states, targets)
            total = total.lerp(terms["train/distillation"], self.hparams["distillation_weight"])
        if batch.supervised:  # a part of a split batch has fewer
            count = (targets >= 0).sum().clamp(min=1)
            means = {name: term.detach() / count for name, term in terms.items()}
            self.log_dict(means, batch_size=len(batch.targets))
        return total / (len(batch.targets) * batch.per_row)

    def on_validation_epoch_start(self) -> None:
        assert self.tokenizer is not None
        self._token_bytes = self.tokenizer.token_bytes.to(self.device)
        self._sums = torch.zeros(4, dtype=torch.float64, device=self.device)

    def validation_step(self, batch: Batch) -> None:
        targets, nats, total = self.nats(batch)
        counted = targets >= 0
        sizes = self._token_bytes[targets.clamp(min=0)] * counted
        self._sums += torch.stack([total, counted.sum(), (nats * (sizes > 0)).sum(), sizes.sum()])

    def on_validation_epoch_end(self) -> None:
        nats, tokens, text_nats, size = self.trainer.strategy.reduce(self._sums, reduce_op="sum")
        split = "test" if self.trainer.testing else "val"
        values = {f"{split}/loss": nats / tokens, f"{split}/bpb": text_nats / (math.log(2) * size)}
        self.log_dict(values, **EQUAL_ON_ALL_RANKS)

    on_test_epoch_start, on_test_epoch_end = on_validation_epoch_start, on_validation_epoch_end

    def test_step(self, batch: Batch) -> None:
        self.validation_step(batch)

    def configure_optimizers(self) -> Any:
        network, scale = self.network, self.hparams["rate_scale"]
        if self.hparams["optimizer"] == "adamw":
            parts: list[Any] = [
                torch.optim.AdamW(self.parameters(), ADAMW_RATE * scale, fused=True)
            ]
        else:
            matrices = [weight for weight in network.blocks.parameters() if weight.ndim == 2]
            taken = {*matrices, network.embedding.weight}
            others = [weight for weight in network.parameters() if weight not in taken]
            table_scale = scale * math.sqrt(TUNED_WIDTH / network.shape.width)
            groups = [
                {"params": [network.embedding.weight], "lr": EMBEDDING_RATE * table_scale},
                {"params": others, "lr": HEAD_RATE * table_scale},
            ]
            parts = [
                torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-10, weight_decay=0, fused=True),
                Muon(matrices, MUON_RATE * scale, weight_decay=0),
            ]
        optimizer = CompositeOptimizer(parts).for_trainer(self.trainer)
        steps = self.trainer.estimated_stepping_batches
        decaying = max(1, self.hparams["decay_share"] * steps)

        def factor(step: int) -> float:
            return min(1, max(0, steps - step) / decaying) if 0 < steps < math.inf else 1

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        progress = min(1, self.global_step / MOMENTUM_STEPS)
        for group in (group for group in optimizer.param_groups if "momentum" in group):
            group["momentum"] = FIRST_MOMENTUM + progress * (LAST_MOMENTUM - FIRST_MOMENTUM)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        assert self.tokenizer is not None
        checkpoints.stamp(
            checkpoint, self, tokenizer=self.tokenizer.definition, chat=self.tokenizer.chat
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._restore_tokenizer(checkpoint)
        resuming = internals.is_fitting(self)
        if self.hparams["teacher"] and not resuming:
            self._take_sizes(checkpoint["hyper_parameters"])
        names = (*NETWORK_SETTINGS, *(OPTIMIZER_SETTINGS if resuming else ()))
        checkpoints.require_unchanged(checkpoint, self, names)

    def _restore_tokenizer(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.read_stamp(checkpoint)
        require("tokenizer" in stored, "This checkpoint holds no GPT.")
        size = checkpoint["hyper_parameters"]["vocab_size"]
        self.tokenizer = Tokenizer(stored["tokenizer"], size, stored["chat"])


def _supervised(network: Transformer, batch: Batch) -> tuple[Tensor, Tensor]:
    """The hidden states that have a target, and those targets."""
    hidden = network.hidden(batch.input_ids, batch.positions).flatten(0, 1)
    targets = batch.targets.flatten()
    if batch.supervised == len(targets):
        return hidden, targets
    # The count is known, so nothing waits for the device.
    scored = (targets < 0).byte().argsort(stable=True)[: batch.supervised]
    return hidden.index_select(0, scored), targets[scored]


def complete_shape(
    vocab_size: int, context: int, depth: int, width: Any, heads: Any, kv_heads: Any
) -> Shape:
    require_positive(context=context, depth=depth, width=width, heads=heads, kv_heads=kv_heads)
    width = width or 64 * depth
    counts = range(math.ceil(width / 128), width)
    heads = heads or next((count for count in counts if width % (2 * count) == 0), 1)
    kv_heads = kv_heads or heads
    require(
        width % (2 * heads) == 0 and heads % kv_heads == 0,
        f"width ({width}) must be an even multiple of heads ({heads}), and heads a multiple of "
        f"kv_heads ({kv_heads}).",
    )
    require(
        vocab_size >= SMALLEST_VOCABULARY,
        f"vocab_size must be at least {SMALLEST_VOCABULARY}, for the bytes and the special tokens.",
    )
    return Shape(vocab_size, context, depth, width, heads, kv_heads)
