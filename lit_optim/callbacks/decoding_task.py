"""What a validation batch asks a generative model to do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lit_optim.errors import require
from lit_optim.generation.prompts import checked_mask, padded
from lit_optim.namespaces import kinds
from lit_optim.training.batches import IGNORED_LABEL, named_tensors


@dataclass
class DecodingTask:
    """Apart from `targets`, the fields are as in `generate`.

    Args:
        targets: `(rows, length)`, the answers alone. Each ends with its first stop token, or
            before its first -100.
    """

    model: Any
    prompts: Any
    targets: Tensor | None = None
    attention_mask: Tensor | None = None
    context: Mapping[str, Tensor] = field(default_factory=dict)
    stop_tokens: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompts, Tensor):
            self.prompts, self.attention_mask = padded(self.prompts)
        self.mask = checked_mask(self.prompts, self.attention_mask, self.context)
        require(
            self.targets is None or (self.targets.ndim == 2 and len(self.targets) == len(self)),
            f"The targets must be (rows, length), with a row for each of the {len(self)} prompts.",
        )

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: Tensor | slice) -> "DecodingTask":
        def pick(tensor: Tensor) -> Tensor:
            return tensor[rows.to(tensor.device) if isinstance(rows, Tensor) else rows]

        return replace(
            self,
            prompts=pick(self.prompts),
            attention_mask=pick(self.mask),
            targets=None if self.targets is None else pick(self.targets),
            context={name: pick(value) for name, value in self.context.items()},
        )


TaskMaker = Callable[[Any, Any], DecodingTask]


def joined(tasks: Sequence[DecodingTask]) -> Iterator[DecodingTask]:
    """As few tasks as the models and the shapes of the contexts allow."""
    groups: dict[Any, list[DecodingTask]] = {}
    for task in tasks:
        shapes = tuple((name, value.shape[1:]) for name, value in task.context.items())
        groups.setdefault((task.model, shapes), []).append(task)

    for group in groups.values():
        first = group[0]
        yield replace(
            first,
            prompts=_stacked([task.prompts for task in group], 0),
            attention_mask=_stacked([task.mask for task in group], 0),
            targets=_stacked([task.targets for task in group], IGNORED_LABEL),
            context={k: torch.cat([task.context[k] for task in group]) for k in first.context},
        )


def _stacked(batches: list[Any], fill: int) -> Tensor:
    return pad_sequence([row for batch in batches for row in batch], True, fill)


def find_model(module: LightningModule, asker: str) -> nn.Module:
    found = list(dict.fromkeys(_generative_parts(module)))
    require(
        len(found) == 1,
        f"{asker} needs one model from `transformers`, or one with `next_logits`, and "
        f"{type(module).__name__} has {len(found)}. Pass `task`, a function from the module and a "
        "batch to a DecodingTask.",
    )
    return found[0]


def _generative_parts(module: Any) -> Iterator[nn.Module]:
    from_transformers = "PreTrainedModel" in kinds(module) and module.can_generate()
    if from_transformers or hasattr(type(module), "next_logits"):
        yield module
    else:
        for child in module.children():
            yield from _generative_parts(child)


def usual_task(model: Any, batch: Any, asker: str) -> DecodingTask:
    """From `input_ids`, `attention_mask` and `labels`, as `transformers` reads them."""
    tensors = dict(named_tensors(batch))
    require(
        "input_ids" in tensors,
        f"{asker} found no `input_ids` in the validation batch. Pass `task`, a function from the "
        "module and a batch to a DecodingTask.",
    )
    tokens, labels = tensors["input_ids"], tensors.get("labels")
    real = tensors.get("attention_mask", torch.ones_like(tokens)).bool()
    if labels is None:
        return DecodingTask(model, tokens, None, real)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        pad = model.config.pad_token_id
        if pad is not None and pad != model.config.eos_token_id:
            labels = labels.masked_fill(labels == pad, IGNORED_LABEL)
        return DecodingTask(model, tokens, labels, real, stop_tokens=[])

    labelled = real & (labels != IGNORED_LABEL) & (real.cumsum(1) > 1)  # nothing predicts the first
    require(
        labels.shape == tokens.shape and bool((labels == tokens)[labelled].all()),
        f"{asker}: the labels must be the input_ids, unshifted, with -100 on the prompt. For any "
        "other layout, pass `task`.",
    )
    before = labelled.cumsum(1) == 0
    length = tokens.shape[1]
    columns = torch.arange(length, device=tokens.device) + before.sum(1, keepdim=True)
    inside = labelled.gather(1, columns % length) & (columns < length)
    targets = labels.gather(1, columns % length).masked_fill(~inside, IGNORED_LABEL)
    return DecodingTask(model, tokens, targets, real & before, stop_tokens=[])
