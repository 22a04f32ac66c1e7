"""`lit-optim generate` for a GPT."""

import importlib
import sys
import time
from typing import Any

from tokenizers.decoders import DecodeStream
from torch import Tensor

from lit_optim.errors import require
from lit_optim.generation import Draft, generate
from lit_optim.hardware.device import default_device, has_fast_bfloat16, is_cpu
from lit_optim.models.gpt.module import GPT
from lit_optim.training import checkpoints


def write(
    checkpoint: dict[str, Any],
    prompt: str = "",
    num_samples: int = 1,
    temperature: float = 0.6,
    top_k: int = 50,
    int8: bool = False,
    draft: str | None = None,
    draft_tokens: int = Draft.tokens,
    **options: Any,
) -> None:
    require(not (int8 and options.get("compile")), "--int8 cannot be combined with --compile.")
    model = GPT.restored(checkpoint)
    tokenizer = model.tokenizer
    assert tokenizer is not None
    if draft:
        guesser = GPT.restored(checkpoints.load(draft))
        require(
            guesser.tokenizer is not None and guesser.tokenizer.definition == tokenizer.definition,
            f"{draft} has another tokenizer. Train the draft with this model as its teacher.",
        )
        options["draft"] = Draft(_ready(guesser, int8), draft_tokens)
    model = _ready(model, int8)
    lead, pieces = "" if tokenizer.chat else prompt, DecodeStream(skip_special_tokens=True)
    several = num_samples > 1
    waiting = ["--- 1\n" * several + lead]  # nothing is printed before the arguments are checked

    def show(tokens: Tensor) -> None:
        piece = pieces.step(tokenizer.bpe, int(tokens[0])) or ""
        print(waiting.pop() if waiting else "", piece, sep="", end="", flush=True)

    options |= {"num_samples": num_samples, "temperature": temperature, "top_k": top_k}
    start = time.perf_counter()
    samples = generate(model, [tokenizer.encode(prompt)], stream=show, **options)
    rate = samples.numel() / (time.perf_counter() - start)
    print()
    for number, tokens in enumerate(samples[1:].tolist(), 2):
        print(f"--- {number}\n{lead}{tokenizer.decode(tokens)}")
    if draft or int8:
        accepted = f", {options['draft'].acceptance:.0%} of guesses accepted" if draft else ""
        print(f"{rate:,.0f} tokens/s{accepted}", file=sys.stderr)


def _ready(model: GPT, int8: bool) -> Any:
    """On a GPU if there is one, and there in bfloat16. INT8 runs on the CPU, in onnxruntime."""
    if int8:
        return importlib.import_module("lit_optim.models.gpt.exporting").in_int8(model)
    model = model.to(device := default_device())
    return model.bfloat16() if not is_cpu(device) and has_fast_bfloat16(device) else model
