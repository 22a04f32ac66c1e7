"""The frozen models."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_optim.errors import InputError, import_extra
from lit_optim.generation.prompts import padded
from lit_optim.training.cache import weights_digest
from lit_optim.training.frozen import Shared


def pretrained(kind: str, name: str, **options: Any) -> Any:
    """`transformers.<kind>.from_pretrained`, which runs no code from the model's own files."""
    transformers = import_extra("transformers", "latent")
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        return getattr(transformers, kind).from_pretrained(
            source, trust_remote_code=False, **options
        )
    except Exception as error:  # the hub, the formats and the tokenizers each have their own types
        raise InputError(
            f"Cannot load {name!r}. It must be a folder, or a model on the Hugging Face hub that "
            f"you have access to and that needs no remote code. {str(error).splitlines()[0]}"
        ) from error


class Frozen(Shared):
    def __init__(self, kind: str, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self.name, self.device, self.dtype = name, device, dtype
        self.tokenizer = pretrained("AutoTokenizer", name)
        self.model = pretrained(kind, name, dtype=dtype).to(device).eval().requires_grad_(False)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the settings and the weights, so a folder that was trained further has another."""
        return weights_digest(self.model, self.model.config.to_json_string())


class FrozenEncoder(Frozen):
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__("AutoModel", name, device, dtype)

    def tokens(self, texts: list[str]) -> list[list[int]]:
        limit = min(self.tokenizer.model_max_length, self.model.config.max_position_embeddings)
        return self.tokenizer(texts, truncation=True, max_length=limit).input_ids

    def states(self, rows: Sequence[list[int]]) -> list[Tensor]:
        tokens, mask = (x.to(self.device) for x in padded(rows))
        states = self.model(input_ids=tokens, attention_mask=mask)[0]
        return list(states[mask].split(list(map(len, rows))))


class FrozenLM(Frozen):
    """Rows are padded on the right, where a causal model needs no mask."""

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, checkpointing: bool = False
    ) -> None:
        super().__init__("AutoModelForCausalLM", name, device, dtype)
        self.embed, self.head = (
            self.model.get_input_embeddings(),
            self.model.get_output_embeddings(),
        )
        # With no cache, transformers waits for the device to look for packed sequences.
        self._with_cache = not checkpointing
        if checkpointing:  # transformers' own switch works only in training mode
            block = import_extra("transformers", "latent").GradientCheckpointingLayer
            for layer in (x for x in self.model.modules() if isinstance(x, block)):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def embedding_rms(self) -> Tensor:
        """Of the looked-up vectors, which some models scale."""
        tokens = torch.arange(len(self.embed.weight), device=self.device)
        squares = [self.embed(part).float().square().mean(1) for part in tokens.split(4096)]
        return torch.cat(squares).mean().sqrt()

    def logits(self, embeddings: Tensor, places: Tensor, states: Tensor | None = None) -> Tensor:
        """In one pass: at `places` among the flattened positions, and then for any final `states`.

        Both go through the model's own forward, which may scale or cap what its head gives.
        """

        def pick(hidden: Tensor) -> Tensor:
            picked = hidden.flatten(0, 1).index_select(0, places)
            return (picked if states is None else torch.cat([picked, states.to(picked)]))[None]

        with self._before_head(pick):
            return self.model(inputs_embeds=embeddings, use_cache=self._with_cache).logits[0]

    def final_states(self, rows: Sequence[list[int]], counts: Sequence[int]) -> list[Tensor]:
        """What the head would get at the last `counts` positions of each row."""
        found: list[Tensor] = []

        def keep(hidden: Tensor) -> Tensor:
            for states, row, count in zip(hidden, rows, counts, strict=True):
                found.append(states[len(row) - count : len(row)].clone())
            return hidden[:1, :1]

        with self._before_head(keep):
            self.model(input_ids=padded(rows)[0].to(self.device), use_cache=False)
        return found

    @contextlib.contextmanager
    def _before_head(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with self.head.register_forward_pre_hook(lambda _, inputs: change(inputs[0])):
            yield
