import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

from lit_optim.callbacks import GPUMonitor, ThroughputLogger
from lit_optim.cli import main
from tests.helpers import Regressor, fitted, loader, make_trainer


def write_run(name, accuracies, rate=100.0, first_step=0, start=1e9, **trainer):
    with SummaryWriter(name, filename_suffix=f".{first_step}") as writer:
        for step, accuracy in enumerate(accuracies, first_step):
            values = {"val/seq_acc": accuracy, "val/loss": 1 - accuracy, "odd": 1.0}
            values |= {"throughput/samples_per_sec": rate, "gpu/energy_wh": step}
            for key, value in values.items():
                writer.add_scalar(key, value, step, walltime=start + 10 * (step - first_step))
    best = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/seq_acc", "mode": "max"}}
    config = {"trainer": {"max_steps": 9, "callbacks": [best], **trainer}}
    Path(name, "config.yaml").write_text(yaml.safe_dump(config))


def compare(capsys, *args):
    try:
        main(["compare", *args])
        status = 0
    except SystemExit as stop:
        status = stop.code
    captured = capsys.readouterr()
    return status, " ".join((captured.out + captured.err).split())


def test_shows_what_differs(capsys):
    write_run("a", [0.5, 0.8, 0.9], precision="32-true")
    write_run("b", [0.85, 0.95, 0.7], rate=250, precision="bf16-mixed")
    status, text = compare(capsys, "a", "b", "--target", "0.92")
    assert status == 0 and "max_steps" not in text
    for line in (
        "trainer.precision 32-true bf16-mixed",
        "times the first 1.00 2.50",
        "GPU energy, Wh 2.00 2.00",
        "val/seq_acc, final 0.9 0.7 val/seq_acc, best 0.9 0.95",
        "val/loss, best 0.1 0.05",
        "val/seq_acc reaches 0.92 never 10.0 s, step 2",
    ):
        assert line in text


@pytest.mark.parametrize(
    ("last", "status"), [(0.95, 0), (0.896, 0), (0.895, 0), (0.894, 1), (math.nan, 1)]
)
@pytest.mark.parametrize("metric", [[], ["--metric", "val/loss"]])
def test_a_regression_sets_the_exit_status(capsys, metric, last, status):
    write_run("a", [0.5, 0.9])
    write_run("b", [0.99, last])
    assert compare(capsys, "a", "b", "--tolerance", "0.005", *metric)[0] == status


def test_a_resumed_run_counts_each_step_once_and_not_the_gap(capsys):
    write_run("a", [0.1, 0.2, 0.99])
    write_run("a", [0.3, 0.6], first_step=2, start=1e9 + 5000)
    write_run("b", [0.6])
    text = compare(capsys, "a", "b", "--target", "0.5")[1]
    assert "val/seq_acc, best 0.6 0.6" in text and "30.0 s, step 4" in text


def test_reads_what_lightnings_loggers_write(capsys):
    for logger in (TensorBoardLogger("a"), CSVLogger("b")):
        fitted(Regressor(), ThroughputLogger(), GPUMonitor(), val=loader(), logger=logger)
    Path("b/lightning_logs/version_0/hparams.yaml").write_text("x: !!python/name:os.abort ''")
    status, text = compare(capsys, "a", "b", "--tolerance", "0")
    assert status == 0 and "peak host memory" in text and "val/loss is within" in text


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["a"], "two or more"),
        (["a", "nowhere"], "no run folder"),
        (["a", "."], "several runs"),
        (["a", "b", "--metric", "val/f1"], "has no val/f1"),
        (["a", "b", "--metric", "odd"], "--mode"),
        (["a", "b", "--tolerance", "0.5"], "--tolerance 0.005"),
    ],
)
def test_mistakes(capsys, args, cause):
    write_run("a", [0.9])
    write_run("b", [0.9])
    status, text = compare(capsys, *args)
    assert status == 2 and cause in text


def test_does_not_wait_for_torch():
    script = (
        "import sys, lit_optim.cli, lit_optim.comparison.command; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


CLEAN = "epoch,step,val_loss\n0,9,0.41\n1,19,0.35\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN.replace(",", ";").upper(), "val_loss, final 0.35 0.35"),
        ("\ufeffMy run\r\n\r\n" + CLEAN.replace(",", "\t") + "\t\t\n", "val_loss, final 0.35 0.35"),
        ("step, val_loss, note\n9, 0.41, fine\n19, 0.35\n", "val_loss, final 0.35 0.35"),
        (CLEAN.replace("0.35", "n/a"), "metrics.csv:3: val_loss is 'n/a'"),
        (CLEAN.replace("0.35", "0,35"), "metrics.csv:3: the row has more fields"),
        ("", "no header with a column named step"),
    ],
)
def test_metrics_as_a_spreadsheet_saves_them(capsys, text, expected):
    for name, content in (("a", CLEAN), ("b", text)):
        Path(name).mkdir()
        Path(name, "metrics.csv").write_text(content, encoding="utf-8")
    assert expected in compare(capsys, "a", "b")[1]


@pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])
def test_a_later_evaluation_is_not_the_final_value(capsys, kind):
    for name in "ab":
        torch.manual_seed(0)
        trainer = make_trainer(logger=kind(name), max_epochs=2, log_every_n_steps=1)
        trainer.fit(Regressor(), loader(), loader())
    trainer.validate(Regressor(), loader())
    status, text = compare(capsys, "a", "b", "--tolerance", "0")
    assert status == 0 and "steps 16 16" in text and "val/loss afterwards, final - " in text
