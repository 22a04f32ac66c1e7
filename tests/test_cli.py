import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_optim.cli import main
from lit_optim.hardware import device
from lit_optim.runs.arguments import recipes
from tests.helpers import ROOT, TINY_PEPTIDE, assert_identical, shared_file, small_flags

FIRST_TRIED = ("peptide_quick", "peptide_real", "peptide_4090", "gpt_quick", "latent_prompt")
LAST = "lightning_logs/version_0/checkpoints/last.ckpt"
TINY = [f"--model.{key}={value}" for key, value in TINY_PEPTIDE.items()]
FIT = ["fit", "--config", "peptide_quick", *TINY, "--data.batch_size=8", "--data.eval_size=12"]
FIT += ["--trainer.max_steps=4", "--trainer.val_check_interval=2", "--trainer.log_every_n_steps=2"]
FIT += ["--trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    main([*FIT, f"--trainer.default_root_dir={folder}"])
    return folder


@pytest.fixture
def run(finished_run):
    """A finished run's checkpoint, moved away from everything else."""
    return shutil.copy(finished_run / LAST, "moved.ckpt")


def read_tsv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines(), delimiter="\t"))


def refusal(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main(list(args))
    assert stop.value.code == 2
    return capsys.readouterr().err.partition("error: ")[2]


def test_tensorboard_has_scalars_pictures_and_hyperparameters(finished_run):
    events = EventAccumulator(str(finished_run / "lightning_logs/version_0")).Reload()
    assert set(events.Tags()["scalars"]) >= {
        "train/loss",
        "val/seq_acc",
        "val/token_acc",
        "val/mass_error_ppm",
        "val_refinement/seq_acc_step_2",
        "throughput/samples_per_sec",
        "throughput/mfu",
        "cpu/memory_gib",
    }
    assert len(events.Scalars("val/seq_acc")) == 2
    assert set(events.Tags()["images"]) >= {"val/spectrum_0", "val/refinement"}
    assert b"model.width" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_evaluation_needs_only_the_checkpoint(run, capsys):
    main(["validate", "--ckpt_path", run])
    main(["test", "--ckpt_path", run])
    printed = capsys.readouterr().out
    assert "val/seq_acc" in printed
    assert "test/seq_acc" in printed
    main(["predict", "--ckpt_path", run, "--output", "out/é.tsv", "--data.eval_size=5"])
    rows = read_tsv("out/é.tsv")
    assert list(rows[0]) == ["index", "peptide", "score", "mass_error_ppm"]
    assert [row["index"] for row in rows] == list("01234")


def test_a_resumed_run_keeps_its_folder_and_flags_win(capsys):
    main(FIT)
    assert f"{LAST}\nreview" in capsys.readouterr().out
    main(["fit", "--ckpt_path", LAST, "--trainer.max_steps=6", "--model.dropout=0.25"])
    checkpoint = torch.load(LAST, weights_only=True)
    assert checkpoint["global_step"] == 6
    assert checkpoint["hyper_parameters"]["dropout"] == 0.25
    assert checkpoint["lit_optim"]["format"] == 1
    assert not Path("lightning_logs/version_1").exists()
    assert "learning_rate=0.01" in refusal(
        capsys, "fit", "--ckpt_path", LAST, "--model.learning_rate=1"
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--model.widht=64"], "widht"),
        (["--model.width=wide"], "wide"),
        (["--model.heads=7"], "multiple of heads"),
        (["--data.batch_size=0"], "batch_size must be positive"),
        (["--data.curriculum=[{max_length: 3}]"], "min_length <= max_length"),
        (["--data.train_path=absent.mgf"], "no file at absent.mgf"),
        (["--trainer.accelerator=abacus"], "abacus"),
        (["--trainer.max_steps=-5"], "max_steps"),
        (["--ckpt_path=absent.ckpt"], "no checkpoint file at absent.ckpt"),
        (["--config=peptide_quik"], "peptide_quick"),
    ],
)
def test_mistakes_get_a_short_message(capsys, args, cause):
    message = refusal(capsys, *FIT, *args)
    assert cause in message
    assert len(message.splitlines()) < 12


def test_damaged_and_future_checkpoints(run, capsys):
    Path("cut.ckpt").write_bytes(Path(run).read_bytes()[:5000])
    assert "truncated" in refusal(capsys, "test", "--ckpt_path=cut.ckpt")
    assert "width=40" in refusal(capsys, "test", f"--ckpt_path={run}", "--model.width=48")
    checkpoint = torch.load(run)
    checkpoint["lit_optim"]["format"] = 2
    torch.save(checkpoint, run)
    assert "format 2" in refusal(capsys, "test", f"--ckpt_path={run}")


@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_cannot_choose_what_is_imported(run, capsys, monkeypatch, nested):
    Path("planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(".")
    checkpoint = torch.load(run)
    if nested:
        checkpoint["hyper_parameters"]["preprocessing"] = {"class_path": "planted.Thing"}
    else:
        checkpoint["lit_optim"]["classes"]["model"] = "planted.Thing"
    torch.save(checkpoint, run)
    assert refusal(capsys, "test", f"--ckpt_path={run}")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "recipe",
    [x if x in FIRST_TRIED else pytest.param(x, marks=pytest.mark.slow) for x in recipes()],
)
def test_every_recipe_starts_on_a_cpu_without_bfloat16(recipe, monkeypatch, caplog):
    monkeypatch.setattr(device, "has_fast_bfloat16", lambda _: False)
    small = small_flags(recipe)
    with torch.compiler.set_stance("force_eager"):
        main(["fit", "--config", recipe, *small])
    asked = yaml.safe_load(recipes()[recipe].read_text())["trainer"]["precision"]
    assert ("so the run uses 32-true" in caplog.text) == (asked != "32-true")
    assert torch.load(LAST)["global_step"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_real_signal_to_the_whole_process_group(number):
    stages = [{"steps": 40, "max_length": 8}, {"steps": 40, "noise_peaks": 2, "spectrum_loss": 0.1}]
    command = [sys.executable, "-m", "lit_optim"]
    args = [
        *FIT,
        "--trainer.max_steps=150",
        "--trainer.val_check_interval=30",
        "--model.dropout=0.1",
    ]
    args += ["--data.num_workers=1", f"--data.curriculum={json.dumps(stages)}"]
    subprocess.run([*command, *args, "--trainer.default_root_dir=whole"], check=True)
    with subprocess.Popen([*command, *args], start_new_session=True) as process:
        while process.poll() is None and not Path(LAST).exists():
            time.sleep(0.01)
        os.killpg(process.pid, number)
    assert process.returncode in (128 + number, -signal.SIGKILL)
    assert torch.load(LAST)["global_step"] < 150
    subprocess.run([*command, "fit", "--ckpt_path", LAST], check=True)
    for key in ("state_dict", "current_model_state"):
        assert_identical(torch.load(LAST)[key], torch.load(f"whole/{LAST}")[key])


@pytest.mark.slow
def test_the_quick_exit_is_silent():
    result = subprocess.run(
        [sys.executable, "-m", "lit_optim", "fit", "--help"], capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.slow
def test_the_exit_loses_no_file_and_no_error():
    Path("mine.py").write_text(
        "import lightning.pytorch as pl\n"
        "LOG = open('module', 'w')\n"
        "class Sloppy(pl.Callback):\n"
        "    shared = open('class', 'w')\n"
        "    def on_train_end(self, *_):\n"
        "        self.own = open('instance', 'w')\n"
        "        for file in (LOG, self.shared, self.own):\n"
        "            file.write('kept')\n"
        "        raise RuntimeError('planted')\n"
    )
    command = [sys.executable, "-m", "lit_optim", *FIT, "--trainer.callbacks+=mine.Sloppy"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "RuntimeError: planted" in result.stderr and "leaked" not in result.stderr
    assert [Path(x).read_text() for x in ("module", "class", "instance")] == ["kept"] * 3


@pytest.mark.slow
def test_real_spectra_are_memorised():
    path = shared_file("spectra/casanovo_sample_proforma.mgf")
    main(["fit", "--config=peptide_quick", f"--data.train_path={path}", "--trainer.max_steps=200"])
    main(["predict", f"--ckpt_path={LAST}", f"--data.predict_path={path}", "--output=p.tsv"])
    lines = Path(path).read_text().splitlines()
    labels = [line[4:].replace("I", "L") for line in lines if line.startswith("SEQ=")]
    hits = sum(row["peptide"] == labels[int(row["index"])] for row in read_tsv("p.tsv"))
    assert hits >= 0.95 * 128


@pytest.mark.slow
def test_the_wheel_ships_the_recipes():
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target=site"]
    subprocess.run([*pip, str(ROOT)], check=True)
    environment = os.environ | {"PYTHONPATH": "site"}
    subprocess.run([sys.executable, "site/bin/lit-optim", *FIT], check=True, env=environment)
    assert {path.stem for path in Path("site/lit_optim/configs").rglob("*.yaml")} == set(
        recipes("**/*.yaml")
    )
    assert Path(LAST).exists()
