"""`lit-optim generate`."""

import argparse

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from lit_optim.errors import require
from lit_optim.generation.api import generate
from lit_optim.hardware.device import default_device, has_fast_bfloat16, is_cpu
from lit_optim.models.gpt.module import GPT, NETWORK_SETTINGS
from lit_optim.training import checkpoints


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-optim generate",
        description="Continue a text, or answer as a fine-tuned model. The first sample streams.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--ckpt_path", required=True, help="A GPT's checkpoint")
    add("--prompt", default="", help="The start of a text, or the user's message")
    add("--num_samples", type=int, default=1, help="How many to write")
    add("--max_new_tokens", type=int, help="256, or what the model's context has room for")
    add("--temperature", type=float, default=0.6, help="0 is greedy")
    add("--top_k", type=int, default=50, help="Sample among this many likeliest tokens")
    add("--top_p", type=float, help="Then among the fewest that hold this share")
    add("--seed", type=int, help="To repeat a result")
    add("--compile", action="store_true", help="Compile the step first")
    options = vars(parser.parse_args(args[1:]))

    model, prompt = load(options.pop("ckpt_path")), options.pop("prompt")
    tokenizer = model.tokenizer
    assert tokenizer is not None
    lead, pieces = "" if tokenizer.chat else prompt, DecodeStream(skip_special_tokens=True)
    several = options["num_samples"] > 1
    waiting = ["--- 1\n" * several + lead]  # nothing is printed before the arguments are checked

    def show(tokens: Tensor) -> None:
        piece = pieces.step(tokenizer.bpe, int(tokens[0])) or ""
        print(waiting.pop() if waiting else "", piece, sep="", end="", flush=True)

    samples = generate(model, [tokenizer.encode(prompt)], stream=show, **options)
    print()
    for number, tokens in enumerate(samples[1:].tolist(), 2):
        print(f"--- {number}\n{lead}{tokenizer.decode(tokens)}")


def load(path: str) -> GPT:
    """Ready to decode: on a GPU if there is one, and there in bfloat16."""
    checkpoint = checkpoints.load(path)
    require("tokenizer" in checkpoints.read_stamp(checkpoint), f"{path} holds no GPT.")
    with torch.device("meta"):
        model = GPT(**{name: checkpoint["hyper_parameters"][name] for name in NETWORK_SETTINGS})
    model.to_empty(device=(device := default_device())).restore(checkpoint)
    return model.bfloat16() if not is_cpu(device) and has_fast_bfloat16(device) else model
