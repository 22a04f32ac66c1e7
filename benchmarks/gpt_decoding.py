"""Decoding the 178.5M GPT, against `transformers` on a Llama of that size, and with no cache."""

import argparse
import functools

import torch
import transformers as hf

from benchmarks.common import DEVICE, header, quiet, race, row, speedup_row, spread
from benchmarks.decoding import NEW, PROMPT, random_prompts, theirs
from benchmarks.gpt_training import D12, llama_config
from lit_optim import generate
from lit_optim.models.gpt import GPT


def measure(network, llama, rows, compile):
    tokens = random_prompts(rows, PROMPT)
    ours = functools.partial(generate, network, tokens, max_new_tokens=NEW, stop_tokens=[])
    peer = functools.partial(theirs, llama, tokens, max_new_tokens=NEW, eos_token_id=None)
    sides = {"transformers": peer, "ours": ours}
    if compile:
        sides["ours, compiled"] = functools.partial(ours, compile=True)
    race(sides, 1)
    seconds, _ = race(sides, 3)
    for name, times in seconds.items():
        row(f"batch {rows}: {name}, tokens/s", spread([rows * NEW / t for t in times], 0))
        if name != "transformers":
            speedup_row(f"batch {rows}: {name} / transformers", seconds["transformers"], times, 2)
    if rows == 1:
        pair, _ = race({"cached": ours, "uncached": functools.partial(ours, use_cache=False)}, 1)
        speedup_row("batch 1: ours / uncached", pair["uncached"], pair["cached"], 10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    quiet()
    dtype = getattr(torch, arguments.dtype)
    with DEVICE:
        network = GPT(**D12).to(dtype)
        llama = hf.AutoModelForCausalLM.from_config(
            llama_config(network.network.shape), dtype=dtype
        ).eval()
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    header(f"GPT decoding in {arguments.dtype}")
    for rows in (1, 16):
        measure(network, llama, rows, arguments.compile)
