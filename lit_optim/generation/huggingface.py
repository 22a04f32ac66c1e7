"""Drivers for the causal and encoder-decoder models of `transformers`, as they are."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import BaseModelOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lit_optim.errors import require
from lit_optim.generation.cache import KVCache
from lit_optim.generation.drivers import Driver
from lit_optim.generation.prompts import Prompts, lined_up

ATTENTION_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class _SelfAttention(cache_utils.DynamicLayer):
    """Shows one layer of our cache. A sliding window keeps all keys, and is left to the mask."""

    def __init__(self, cache: KVCache, index: int) -> None:
        self.cache, self.index, self.is_initialized = cache, index, True

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return isinstance(self.cache.start, Tensor)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        return self.cache.append(self.index, key_states, value_states)

    def get_seq_length(self) -> Any:
        return self.cache.start

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.cache.columns.shape[0], 0


class _CrossAttention(_SelfAttention):
    keys = property(lambda self: self.update(None, None)[0])
    values = property(lambda self: self.update(None, None)[1])

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        return self.cache.once(self.index, lambda: (key_states, value_states))


def _attend_in_groups(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """For one new token, heads that share their keys read them together, and copy none."""
    rows, heads, count, dim = query.shape
    by_head = options.get("position_bias") is not None or (
        attention_mask is not None and attention_mask.shape[1] > 1
    )
    if count > 1 or heads == key.shape[1] or by_head:
        return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)
    query, options["is_causal"] = query.reshape(rows, key.shape[1], -1, dim), False
    mixed, _ = sdpa_attention_forward(None, query, key, value, attention_mask, *args, **options)  # type: ignore[arg-type]
    return mixed.transpose(1, 2).reshape(rows, 1, heads, -1), None


class Causal(Driver):
    def __init__(self, model: Any) -> None:
        require(
            model.can_generate(),
            f"A {type(model).__name__} has no language-model head. Load it with "
            "AutoModelForCausalLM or AutoModelForSeq2SeqLM.",
        )
        super().__init__(model)
        self.takes = set(inspect.signature(type(model).forward).parameters)
        self.cache_argument = "cache" if "cache" in self.takes else "past_key_values"
        layers = cache_utils.DynamicCache(config=model.config).layers
        self.depth = getattr(model.config, "num_decoder_layers", None) or len(layers)
        self.caches = self.cache_argument in self.takes and all(
            type(layer) in ATTENTION_LAYERS for layer in layers
        )
        self.causal, self.checks_guesses = not model.config.is_encoder_decoder, True
        self.limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.shares_prefixes = _reads_prompts_in_parts(model, self.takes)
        stops = model.generation_config.eos_token_id
        self.stop_tokens = [stops] if isinstance(stops, int) else list(stops or [])
        self.pad_token = model.generation_config.pad_token_id
        masked = model.config._attn_implementation in ("sdpa", "eager")
        self.compilable = masked and model._can_compile_fullgraph
        self.replayable = self.compilable and len({x.device for x in model.parameters()}) == 1

    def prepare(self, tokens: Tensor, mask: Tensor, context: Mapping[str, Tensor]) -> Prompts:
        require(not context, "Models from `transformers` take no context. Give embeddings instead.")
        return super().prepare(tokens, mask, context)

    @contextlib.contextmanager
    def decoding(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward:  # not the user's own
                ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend_in_groups
                stack.callback(ALL_ATTENTION_FUNCTIONS._local_mapping.pop, "sdpa", None)
            yield

    def begin(self, cache: KVCache) -> None:
        self.past = self._view(cache, _SelfAttention)

    def next_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self._cached(tokens, cache, 1)[:, 0]

    def last_logits(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self._cached(tokens, cache, tokens.shape[1])

    def _cached(self, tokens: Tensor, cache: KVCache, count: int) -> Tensor:
        mask = None if cache.mask is None else cache.mask[:, 0, -1]
        cached = {self.cache_argument: self.past, "use_cache": True}
        return self._call(tokens, mask, cache.positions, cache.context, count, **cached)

    def parallel_logits(self, prompts: Prompts, answers: Tensor, count: int) -> Tensor:
        if prompts.tokens.is_floating_point():
            answers = self.model.get_input_embeddings()(answers)
        tokens = torch.cat([prompts.tokens, answers], 1)
        positions = torch.arange(tokens.shape[1], device=tokens.device) - prompts.pads[:, None]
        mask, positions = positions >= 0, positions.clamp(0, self.limit and self.limit - 1)
        return self._call(tokens, mask, positions, prompts.context, count, use_cache=False)

    def forced_logits(self, prompts: Prompts, answers: Tensor) -> Tensor:
        """These models are trained with the last token in their input too."""
        return self.parallel_logits(prompts, answers, answers.shape[1] + 1)[:, :-1]

    def _view(self, cache: KVCache, kind: type[_SelfAttention]) -> cache_utils.Cache:
        return cache_utils.Cache([kind(cache, index) for index in range(self.depth)])

    def _call(
        self,
        tokens: Tensor,
        mask: Tensor | None,
        positions: Tensor,
        context: Mapping[str, Tensor],
        count: int,
        **arguments: Any,
    ) -> Tensor:
        optional = {"position_ids": positions, "logits_to_keep": count}
        arguments |= {name: value for name, value in optional.items() if name in self.takes}
        return self.model(**_inputs(tokens), attention_mask=mask, **arguments).logits[:, -count:]


class EncoderDecoder(Causal):
    """The prompts are encoded once. The decoder's own prompt is its start token."""

    def prepare(self, tokens: Tensor, mask: Tensor, context: Mapping[str, Tensor]) -> Prompts:
        prompts = super().prepare(tokens, mask, context)
        length = prompts.tokens.shape[1]
        require(
            length <= (self.limit or length),
            f"A prompt has {length} tokens, and the model's context limit is {self.limit}.",
        )
        # An encoder counts positions from the first column, so its padding goes behind.
        real = torch.arange(length, device=mask.device) < length - prompts.pads[:, None]
        source = torch.zeros_like(prompts.tokens).index_put_((real,), tokens[mask])
        encoded = self.model.get_encoder()(**_inputs(source), attention_mask=real)[0]
        settings = self.model.generation_config
        start = settings.decoder_start_token_id
        start = settings.bos_token_id if start is None else start
        require(start is not None, "The model's generation_config has no decoder_start_token_id.")
        starts = prompts.pads.new_full((len(tokens), 1), start)
        return lined_up(starts, starts == start, {"encoded": encoded, "real": real})

    def begin(self, cache: KVCache) -> None:
        views = (self._view(cache, kind) for kind in (_SelfAttention, _CrossAttention))
        self.past = cache_utils.EncoderDecoderCache(*views)
        self.past.is_updated = dict.fromkeys(range(self.depth), cache.length > 0)

    def forced_logits(self, prompts: Prompts, answers: Tensor) -> Tensor:
        return Driver.forced_logits(self, prompts, answers)

    def _call(
        self,
        tokens: Tensor,
        mask: Tensor | None,
        positions: Tensor,
        context: Mapping[str, Tensor],
        count: int,
        **arguments: Any,
    ) -> Tensor:
        encoded = BaseModelOutput(context["encoded"])
        arguments |= {"encoder_outputs": encoded, "attention_mask": context["real"]}
        output = self.model(decoder_input_ids=tokens, decoder_attention_mask=mask, **arguments)
        return output.logits[:, -count:]


def _reads_prompts_in_parts(model: Any, takes: set[str]) -> bool:
    """As serving engines need it to, unless a prompt's end changes how its start is read."""
    config = model.config.get_text_config()
    bidirectional = (
        "token_type_ids" in takes
        or not getattr(config, "is_causal", True)
        or getattr(config, "use_bidirectional_attention", False)
    )
    rotation = str(getattr(config, "rope_parameters", ""))
    by_length = "dynamic" in rotation or "longrope" in rotation
    serves = model._supports_attention_backend and "position_ids" in takes
    return serves and not (bidirectional or by_length)


def _inputs(tokens: Tensor) -> dict[str, Tensor]:
    return {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens}
