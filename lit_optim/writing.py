"""`lit-optim generate`: its flags, and the choice of a model by its checkpoint."""

import argparse
import importlib

from lit_optim.errors import require
from lit_optim.startup import import_quickly

NAMES = {"gpt": "a GPT", "formula_vae": "a formula VAE"}
OWN_FLAGS = dict.fromkeys(("int8", "draft", "draft_tokens"), "gpt")
OWN_FLAGS |= dict.fromkeys(("towards", "spread", "tc"), "formula_vae")


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lit-optim generate",
        description="A GPT continues a text, or answers if it was fine-tuned. A formula VAE "
        "samples near a formula, or between two.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--ckpt_path", required=True, help="The checkpoint of a GPT or a formula VAE")
    add("--prompt", help="The start of a text, the user's message, or a formula")
    add("--num_samples", type=int, help="By default 1 text or 10 formulas")
    add("--max_new_tokens", type=int, help="By default 256, or what the context has room for")
    add("--temperature", type=float, help="0 is greedy. By default 0.6 for text, 0 for formulas")
    add("--top_k", type=int, help="Sample among this many likeliest tokens. For text, 50")
    add("--top_p", type=float, help="Then among the fewest that hold this share")
    add("--seed", type=int, help="To repeat a result")
    add("--compile", action="store_true", help="Compile the step first")
    add = parser.add_argument_group("for a GPT").add_argument
    add("--int8", action="store_true", help="Decode with 8-bit weights, on the CPU")
    add("--draft", help="The checkpoint of a small student, for speculative decoding")
    add("--draft_tokens", type=int, help="Its guesses for each pass of the model. By default 4")
    add = parser.add_argument_group("for a formula VAE").add_argument
    add("--towards", help="A second formula. The samples are evenly spaced between the two")
    add("--spread", type=float, help="Noise, as a multiple of the latent vector's own size")
    add("--tc", type=float, help="The formulas' Tc in kelvin. By default, the training mean")
    options = vars(parser.parse_args(args[1:]))

    checkpoints = import_quickly("lit_optim.training.checkpoints")  # `--help` has no need of it
    checkpoint = checkpoints.load(path := options.pop("ckpt_path"))
    model = checkpoints.model_in(checkpoint)
    require(model in NAMES, f"{path} holds no GPT and no formula VAE.")
    for flag, owner in OWN_FLAGS.items():
        require(
            flag not in options or owner == model,
            f"--{flag} is for {NAMES[owner]}, and {path} holds {NAMES[model]}.",
        )
    importlib.import_module(f"lit_optim.models.{model}.command").write(checkpoint, **options)
