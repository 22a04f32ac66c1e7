"""Wall time of each command as a user meets it, on a small input and on a larger one."""

import argparse
import itertools
import os
import random
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import DATA, header, lit_optim, race, row, spread
from lit_optim import generate
from lit_optim.metrics import SequenceExactMatch
from lit_optim.models.gpt import GPT

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"
ONE_STEP = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0"]


def seconds(args):
    start = time.perf_counter()
    lit_optim(*args)
    return f"{time.perf_counter() - start:.1f}"


def write_inputs(scale):
    """At scale 10: 12,800 spectra, 11 MB of text and 100,000 formulas."""
    spectra = (DATA / "spectra" / "casanovo_sample_massivekb.mgf").read_text()
    Path(f"{scale}.mgf").write_text(spectra * 10 * scale)
    words, dice = (DATA / "text" / "gsm8k-train.jsonl").read_text().split(), random.Random(0)
    Path(f"{scale}.txt").write_text(" ".join(dice.choices(words, k=200_000 * scale)))
    metals = ["Nb", "V", "Ta", "Mo", "W", "Zr", "Ti", "Hf", "Re", "Ru", "Rh", "Pd"]
    rows = (
        "".join(f"{x}{dice.randint(1, 999) / 100}" for x in dice.sample(metals, 3)) + f",{n % 30}\n"
        for n in range(10_000 * scale)
    )
    Path(f"{scale}.csv").write_text("".join(["formula,Tc\n", *rows]))


def commands(scale):
    def fit(recipe, suffix):
        folder = f"--trainer.default_root_dir={suffix}{scale}"
        return "fit", f"--config={recipe}", f"--data.train_path={scale}.{suffix}", folder, *ONE_STEP

    mgf, txt, csv = (f"--ckpt_path={kind}{scale}/{LAST}" for kind in ("mgf", "txt", "csv"))
    return {
        "fit to the first checkpoint: spectra": fit("peptide_quick", "mgf"),
        "fit to the first checkpoint: text": fit("gpt_quick", "txt"),
        "fit to the first checkpoint: formulas": fit("formula_vae_quick", "csv"),
        "validate: text": ("validate", txt),
        "validate: formulas": ("validate", csv),
        "test: spectra": ("test", mgf, f"--data.test_path={scale}.mgf"),
        "predict: spectra": ("predict", mgf, f"--data.predict_path={scale}.mgf"),
        "generate: 2 or 20 texts": ("generate", txt, f"--num_samples={2 * scale}"),
        "generate: 10 or 100 formulas": (
            "generate",
            csv,
            "--prompt=Nb3V",
            f"--num_samples={10 * scale}",
        ),
        "compare: 2 or 20 runs": ("compare", *itertools.repeat(f"csv{scale}", 2 * scale)),
    }


def by_model_size(scale):
    """A GPT of 10M parameters, or at scale 10 of 100M."""
    depth, vocabulary = {1: (5, 6144), 10: (12, 10_240)}[scale]
    flags = [
        f"--model.depth={depth}",
        f"--model.width={64 * depth}",
        f"--model.vocab_size={vocabulary}",
    ]
    flags += [f"--trainer.default_root_dir=gpt{scale}", "--data.batch_size=1", *ONE_STEP]
    trained = f"--ckpt_path=gpt{scale}/{LAST}"
    return {
        "fit to the first checkpoint: a GPT": ("fit", "--config=gpt_quick", *flags),
        "resume it for one step": ("fit", trained, "--trainer.max_steps=2"),
        "generate 32 tokens from it": ("generate", trained, "--max_new_tokens=32"),
        "export it": ("export", trained),
    }


def functions(scale):
    """Those that have no benchmark at two sizes of their own."""
    model, metric = GPT(depth=4, vocab_size=8192, context=256), SequenceExactMatch(0)
    prompts = [torch.randint(8000, (10 + n % 90,)).tolist() for n in range(32 * scale)]
    tokens = torch.randint(1000, (10_000 * scale, 100))
    return {
        "generate: 32 or 320 prompts": lambda: generate(
            model, prompts, max_new_tokens=32, stop_tokens=[], top_k=50
        ),
        "SequenceExactMatch: 10,000 or 100,000 rows": lambda: metric(tokens, tokens),
    }


def at_both_sizes(cases, time_one):
    for (name, small), large in zip(cases(1).items(), cases(10).values(), strict=True):
        row(name, f"{time_one(small)}, and {time_one(large)} at ten times the size")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    header("Commands, in seconds")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        for words in (["--help"], ["fit", "--help"], ["export", "--help"]):
            row(" ".join(words), seconds(words))
        write_inputs(1), write_inputs(10)
        at_both_sizes(commands, seconds)
        at_both_sizes(by_model_size, seconds)
        for kind in ("mgf", "csv"):
            row(
                f"export: the {kind} file's model",
                seconds(["export", f"--ckpt_path={kind}1/{LAST}"]),
            )
    at_both_sizes(functions, lambda call: spread(race({"": call}, 3)[0][""], 2))
