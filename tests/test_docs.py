"""Runs each page's blocks in order, with every fit cut to two steps.

A block under `<!-- needs a GPU -->` is left out, and so is a shell block under
`<!-- needs a download -->`.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import lightning.pytorch as pl
import nbclient
import nbformat
import pytest
import torch
import yaml

from lit_optim import callbacks
from lit_optim.cli import main
from tests.helpers import LAST, ROOT, Regressor, loader, on_two_ranks, shared_file

pytestmark = pytest.mark.slow
BLOCK = re.compile(r"(?:<!-- needs a (\w+) -->\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")) if "```" in page.read_text()
]
SHORT = ["--trainer.max_steps=2", "--trainer.val_check_interval=2", "--trainer.limit_val_batches=1"]
SHORT += ["--trainer.check_val_every_n_epoch=null", "--data.batch_size=2"]
SMALLER = {
    "formula_vae": ["--model.width=32", "--model.depth=1", "--model.latent=8"],
    "peptide_4090": ["--model.supervision_steps=1"],
}
FIRST = "lit-optim fit --config peptide_quick --data.eval_size 4"
EARLIER = {
    "checkpoints.md": FIRST,
    "compare.md": f"{FIRST}\n{FIRST}\n{FIRST} --trainer.default_root_dir before\n"
    f"{FIRST} --trainer.default_root_dir after",
}
SCRIPT = "from tests.helpers import *\nmake_trainer().fit(Regressor(), loader(256))"
RUN = """
model: {class_path: tests.helpers.Regressor}
data: {class_path: tests.test_docs.Rows}
trainer: {max_epochs: 2}
"""


class Rows(pl.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()

    def train_dataloader(self):
        return loader()

    val_dataloader = train_dataloader


class Unlucky(Regressor):
    def loss(self, batch):
        return super().loss(batch) * torch.nan


def make_files(text):
    """Those that a page speaks of as the reader's own."""
    texts = dict.fromkeys(["train.py", "your_script.py"], SCRIPT) | {"run.yaml": RUN}
    texts["chats.jsonl"] = '{"prompt": "ping", "answer": "pong"}\n' * 40
    texts["primary.tsv"] = "formula\ttc\n" + "".join(f"Nb{n}Sn\t9\n" for n in range(1, 99))
    texts["proteins.fasta"] = ">one\nMAAAAKGGGGGRSSSSSLKTTTTTTR\n"
    for name, content in texts.items():
        Path(name).write_text(content)
    for name in set(re.findall(r"\w+\.(?:mgf|mzML)\b", text)):
        source = "TMT10-Trial-8.mzML" if "mzML" in name else "casanovo_sample_proforma.mgf"
        shutil.copyfile(shared_file(f"spectra/{source}"), name)
    shutil.copytree(ROOT / "configs", "configs")
    if "step_412" in text:
        guard = callbacks.NaNGuard()
        pl.Trainer(callbacks=[guard], max_steps=1).fit(Unlucky(), loader(8))
        os.renames(guard.saved[0], "lightning_logs/version_0/nan_guard/step_412_rank_0.pt")


def run_command(args):
    if args[0] == "fit":
        args += [flag for key in SMALLER if key in " ".join(args[:3]) for flag in SMALLER[key]]
        args += SHORT
    args += ["--levers=precision"] * (args[0] == "tune")
    try:
        with torch.compiler.set_stance("force_eager"):
            main(args)
    except SystemExit as exit:
        assert not exit.code


def run_shell(text):
    for line in text.replace("\\\n", "").splitlines():
        words = shlex.split(
            os.path.expandvars(line.replace("python -m lit_optim", "lit-optim")), True
        )
        if len(words) == 1 and "=" in words[0]:
            os.environ.update([words[0].split("=", 1)])
        elif "ddp" in words:
            on_two_ranks(run_command, words[1:])
        elif words[:1] == ["lit-optim"]:
            run_command(words[1:])
        elif words:
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            command = shlex.join(words).replace("tensorboard", "tensorboard --inspect")
            environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
            subprocess.run(["bash", "-c", command], check=True, env=environment)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_block_runs(page):
    make_files(page.read_text())
    run_shell(EARLIER.get(page.name, ""))
    names = {name: getattr(callbacks, name) for name in callbacks.__all__}
    names |= {
        "torch": torch,
        "Trainer": pl.Trainer,
        "ModelCheckpoint": pl.callbacks.ModelCheckpoint,
    }
    names |= {"model": Regressor(), "MyModel": Unlucky, "train_loader": loader()}
    names["my_callback"] = pl.Callback()
    blocks = BLOCK.findall(page.read_text())
    assert blocks
    for needs, language, text in blocks:
        if needs == "GPU" or (needs and language == "bash"):
            continue
        if language == "bash":
            run_shell(text)
        elif language == "python":
            exec(text.replace("max_epochs=20", "max_epochs=2, levers=['precision']"), names)
        elif language == "yaml":
            if isinstance(yaml.safe_load(text), list):
                text = f"trainer:\n  callbacks:\n{textwrap.indent(text, '    ')}"
            Path("overlay.yaml").write_text(text)
            run_shell(f"{FIRST} --config overlay.yaml")
            assert Path(LAST).exists()
        elif language == "json":
            assert all(isinstance(json.loads(line), dict) for line in text.splitlines())
        else:
            assert language in ("", "text")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_plot(path):
    notebook = nbformat.read(path, 4)
    nbclient.NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
