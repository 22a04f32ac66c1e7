"""The `latent_prompt` recipe's table: on the generated task, and after a short run on SQuAD."""

import argparse
import re
import tempfile
import time

from benchmarks.common import header, lit_optim, row
from benchmarks.latent_prompt import SQUAD

CASES = {
    "generated": [],
    # Without the teacher, whose pass over 8,000 contexts would take a CPU half an hour.
    "squad": [f"--data.train_path={SQUAD}", "--model.distillation_weight=0", "--model.slots=8"],
}
CASES["squad"] += ["--model.text_encoder=sentence-transformers/all-MiniLM-L6-v2"]
CASES["squad"] += ["--trainer.max_steps=150", "--data.eval_size=96"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES))
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder:
            root, start = f"--trainer.default_root_dir={folder}", time.perf_counter()
            lit_optim(
                "fit", "--config=latent_prompt", root, "--trainer.limit_val_batches=0", *CASES[case]
            )
            header(f"Latent prompts: {case}")
            row("training, s", f"{time.perf_counter() - start:.0f}")
            last = f"{folder}/lightning_logs/version_0/checkpoints/last.ckpt"
            output = lit_optim("test", f"--ckpt_path={last}", root)
        exact = float(re.search(r"test/exact_match\W+(\d[\d.]*)", output)[1])
        row(
            "held-out exact match",
            f"{exact:.3f}",
            *((0.8, exact > 0.8) if case == "generated" else ()),
        )
        print(
            "\n```", re.search(r"model +prompt.*(\n.+){12}", output)[0], "```", sep="\n", flush=True
        )
