"""Tiny generative models, one for each way into the engine."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from lit_optim.nn.transformer import CrossAttention, merge_heads, split_heads

VOCABULARY, LIMIT = 24, 64


class Tiny(nn.Module):
    """A `Decoder`. `fault` plants a bug: `position` in its cache, or `leak` in its mask."""

    context_limit, replayable = LIMIT, True

    def __init__(self, fault=None, width=32):
        super().__init__()
        self.fault = fault
        self.embed, self.position = nn.Embedding(VOCABULARY, width), nn.Embedding(LIMIT, width)
        self.qkv = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(2))
        self.cross = CrossAttention(width, 2)
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(width, VOCABULARY)

    def forward(self, tokens, memory=None):
        def attend(layer, *parts):
            return F.scaled_dot_product_attention(*parts, is_causal=self.fault != "leak")

        positions = torch.arange(tokens.shape[1], device=tokens.device)
        memory = None if memory is None else self.cross.project(memory)
        return self.head(self.hidden(tokens, positions, attend, memory))

    def next_logits(self, tokens, cache):
        return self.last_logits(tokens, cache)[:, -1]

    def last_logits(self, tokens, cache):
        positions, memory = cache.positions, None
        if self.fault == "position" and tokens.shape[1] == 1:
            positions = (positions - 1).clamp(min=0)
        if "memory" in cache.context:
            memory = cache.once("cross", lambda: self.cross.project(cache.context["memory"]))
        return self.head(self.hidden(tokens, positions, cache.attend, memory))

    def hidden(self, tokens, positions, attend, memory):
        x = (tokens if tokens.is_floating_point() else self.embed(tokens)) + self.position(
            positions
        )
        for layer, qkv in enumerate(self.qkv):
            x = x + self.dropout(merge_heads(attend(layer, *split_heads(qkv(x), 3, 2))))
        return x if memory is None else x + self.cross(x, memory)


_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": LIMIT,
    "initializer_range": 0.3,
}
_BART = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 16))
}
_T5 = {
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 16,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 2,
}
CONFIGS = {
    "llama": ("llama", _LLAMA),
    "eager attention": ("llama", _LLAMA | {"attn_implementation": "eager"}),
    "sliding window": ("mistral", _LLAMA | {"sliding_window": 4}),
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}),
    "alibi": ("bloom", {"hidden_size": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}),
    "t5": ("t5", _T5 | {"decoder_start_token_id": 0, "initializer_factor": 3.0}),
    "bart": ("bart", _BART | {"d_model": 16, "init_std": 0.3, "forced_eos_token_id": None}),
}


def build(name, **changes):
    torch.manual_seed(0)
    if name in ("decoder", "function"):
        model = Tiny(**changes).eval()
        return model if name == "decoder" else model.forward
    kind, settings = CONFIGS[name]
    config = hf.AutoConfig.for_model(kind, **_COMMON | settings | changes)
    seq2seq = config.is_encoder_decoder
    return (
        (hf.AutoModelForSeq2SeqLM if seq2seq else hf.AutoModelForCausalLM)
        .from_config(config)
        .eval()
    )


KINDS = ["decoder", "function", *CONFIGS]
