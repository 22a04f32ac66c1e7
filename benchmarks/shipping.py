"""Distillation, speculative decoding and INT8, on Shakespeare and the NIMS formulas."""

import argparse
import functools
import re
import tempfile
from pathlib import Path

import torch

from benchmarks.common import DATA, header, lit_optim, quiet, race, row, speedup_row, spread
from benchmarks.decoding import NEW, PROMPT, random_prompts
from benchmarks.gpt_training import D12
from lit_optim.generation import Draft, generate
from lit_optim.models.gpt import GPT
from lit_optim.models.gpt.exporting import in_int8

SHAKESPEARE = DATA / "text" / "tinyshakespeare.txt"
TEXT = f"--data.train_path={SHAKESPEARE}"
TABLE = f"--data.train_path={DATA / 'superconductors' / 'mdr_supercon_primary.tsv'}"
LARGE = [
    "--model.depth=8",
    "--model.width=512",
    "--model.heads=4",
    "--trainer.val_check_interval=300",
]


def trained(folder, recipe, *flags):
    """The checkpoint, from an earlier call if the folder has one."""
    path = folder / "lightning_logs/version_0/checkpoints/last.ckpt"
    if not path.exists():
        lit_optim("fit", f"--config={recipe}", f"--trainer.default_root_dir={folder}", *flags)
    return path


@functools.cache
def score(path, command, key):
    output = lit_optim(command, f"--ckpt_path={path}", f"--trainer.default_root_dir={path.parent}")
    return float(re.search(rf"{key}\W+(\d[\d.]*)", output)[1])


def gpts(folder, seed=0):
    teacher = trained(folder / "gpt", "gpt_quick", TEXT, *LARGE)
    common = ["gpt_distill", TEXT, f"--seed_everything={seed}", f"--data.seed={seed}"]
    alone = ["--model.teacher=null", "--model.vocab_size=2048", "--model.context=512"]
    student = trained(folder / f"gpt_student_{seed}", *common, f"--model.teacher={teacher}")
    return teacher, student, trained(folder / f"gpt_alone_{seed}", *common, *alone)


def vaes(folder, seed=0):
    once = "--trainer.check_val_every_n_epoch=99"
    teacher = trained(folder / "vae", "formula_vae_quick", TABLE, "--trainer.max_epochs=8", once)
    common = [
        "formula_vae_distill",
        TABLE,
        f"--seed_everything={seed}",
        "--trainer.max_epochs=6",
        once,
    ]
    student = trained(folder / f"vae_student_{seed}", *common, f"--model.teacher={teacher}")
    return teacher, student, trained(folder / f"vae_alone_{seed}", *common, "--model.teacher=null")


def distillation(what, paths, command, key, better):
    teacher, student, alone = (score(path, command, key) for path in paths)
    measured = f"teacher {teacher:.3f}, student {student:.3f}, alone {alone:.3f}"
    row(f"{what}: {key}", measured, "the student wins", better(alone, student) != alone)


def speculation(folder):
    model, guesser = (GPT.restored(torch.load(path)) for path in gpts(folder)[:2])
    held_out = SHAKESPEARE.read_text()[-40_000:]
    prompts = [[model.tokenizer.encode(held_out[n : n + 200])] for n in range(0, 40_000, 5000)]

    def write(**options):
        settings = {"max_new_tokens": NEW, "stop_tokens": [], "seed": 0, **options}
        return torch.cat([generate(model, prompt, **settings) for prompt in prompts])

    for what, options in {"greedy": {}, "sampled": {"temperature": 0.6, "top_k": 50}}.items():
        plain, draft = functools.partial(write, **options), Draft(guesser)
        seconds, tokens = race({"plain": plain, "draft": functools.partial(plain, draft=draft)}, 3)
        assert options or torch.equal(*tokens.values())
        row(f"{what}: guesses accepted", f"{draft.acceptance:.0%}")
        row(f"{what}: tokens/s", spread([len(prompts) * NEW / t for t in seconds["draft"]], 0))
        speedup_row(f"{what}: with a draft, times without", *seconds.values(), 1.5)


def int8_speed():
    model = GPT(**D12)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    sides = {"float32": model, "INT8": in_int8(model)}
    for rows in (1, 16):
        options = {
            "input_ids": random_prompts(rows, PROMPT).cpu(),
            "max_new_tokens": NEW,
            "stop_tokens": [],
        }
        seconds, _ = race(
            {k: functools.partial(generate, v, **options) for k, v in sides.items()}, 3
        )
        row(
            f"178.5M, batch {rows}: INT8 tokens/s",
            spread([rows * NEW / t for t in seconds["INT8"]], 0),
        )
        speedup_row(
            f"178.5M, batch {rows}: times float32", *seconds.values(), 2.5 if rows == 1 else None
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["gpt", "vae", "draft", "int8", "export"])
    parser.add_argument("--folder", type=Path, help="keeps the trained models for another call")
    arguments = parser.parse_args()
    quiet()
    header("Shipping")
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        if "gpt" in arguments.cases:
            distillation("GPT", gpts(folder), "validate", "val/bpb", min)
        if "vae" in arguments.cases:
            distillation("formula VAE", vaes(folder), "test", "test/ar_exact_match", max)
        if "draft" in arguments.cases:
            speculation(folder)
        if "int8" in arguments.cases:
            int8_speed()
        if "export" in arguments.cases:
            flags = [f"--ckpt_path={gpts(folder)[0]}", f"--output={temporary}/onnx"]
            print(f"\n```\n{lit_optim('export', '--int8', *flags)}```")
