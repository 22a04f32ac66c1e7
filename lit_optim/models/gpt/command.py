"""`lit-optim generate` for a GPT."""

from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from lit_optim.generation.api import generate
from lit_optim.hardware.device import default_device, has_fast_bfloat16, is_cpu
from lit_optim.models.gpt.module import GPT, NETWORK_SETTINGS


def write(
    checkpoint: dict[str, Any],
    prompt: str = "",
    num_samples: int = 1,
    temperature: float = 0.6,
    top_k: int = 50,
    **options: Any,
) -> None:
    model = load(checkpoint)
    tokenizer = model.tokenizer
    assert tokenizer is not None
    lead, pieces = "" if tokenizer.chat else prompt, DecodeStream(skip_special_tokens=True)
    several = num_samples > 1
    waiting = ["--- 1\n" * several + lead]  # nothing is printed before the arguments are checked

    def show(tokens: Tensor) -> None:
        piece = pieces.step(tokenizer.bpe, int(tokens[0])) or ""
        print(waiting.pop() if waiting else "", piece, sep="", end="", flush=True)

    options |= {"num_samples": num_samples, "temperature": temperature, "top_k": top_k}
    samples = generate(model, [tokenizer.encode(prompt)], stream=show, **options)
    print()
    for number, tokens in enumerate(samples[1:].tolist(), 2):
        print(f"--- {number}\n{lead}{tokenizer.decode(tokens)}")


def load(checkpoint: dict[str, Any]) -> GPT:
    """Ready to decode: on a GPU if there is one, and there in bfloat16."""
    with torch.device("meta"):
        model = GPT(**{name: checkpoint["hyper_parameters"][name] for name in NETWORK_SETTINGS})
    model.to_empty(device=(device := default_device())).restore(checkpoint)
    return model.bfloat16() if not is_cpu(device) and has_fast_bfloat16(device) else model
