"""The tuner from end to end. Each search starts processes, which makes it slow."""

import json
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_optim
from lit_optim.cli import main
from lit_optim.errors import InputError
from lit_optim.hardware.device import has_fast_bfloat16
from lit_optim.tuning import search
from tests.helpers import BARE, Hooks, assert_identical, weights
from tests.tuning.projects import Data, Demanding, Model

pytestmark = pytest.mark.skipif(
    not has_fast_bfloat16(torch.device("cpu")), reason="the precision lever needs bfloat16 hardware"
)
RUN = BARE | {"accelerator": "cpu", "max_epochs": 1000}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(search, "FINAL_SEC", 0.1)


def verdicts(kind, levers, **options):
    tuned = lit_optim.tune(Model(kind), datamodule=Data(), levers=levers, **RUN | options)
    return tuned, {row.label: row.verdict for row in tuned.report.rows[1:]}


@pytest.mark.slow
def test_the_effective_batch_changes_only_when_asked():
    tuned, _ = verdicts("plain", ["effective batch"], change_batch=True)
    assert tuned.report.settings["effective_batch_size"] == tuned.report.settings["batch_size"] > 32
    assert not verdicts("plain", ["effective batch"])[0].report.settings


@pytest.mark.slow
def test_the_overlay_adds_to_the_run_and_nothing_of_the_users_is_touched(capsys):
    own = {"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"}
    config = {
        "model": {"class_path": "tests.tuning.projects.Model"},
        "data": {"class_path": "tests.tuning.projects.Data"},
        "trainer": {"accelerator": "cpu", "max_epochs": 1000, "callbacks": [own]},
    }
    config["trainer"]["accumulate_grad_batches"] = 2
    Path("run.yaml").write_text(yaml.safe_dump(config))
    main(["tune", "--config", "run.yaml", "--levers", "precision", "larger micro-batch"])
    assert {path.name for path in Path().iterdir()} - {"cache"} == {
        "run.yaml",
        "tuned.yaml",
        "tuned.json",
        "tuned_tensorboard",
    }
    assert "fit --config run.yaml --config tuned.yaml" in capsys.readouterr().out
    record = json.loads(Path("tuned.json").read_text())
    assert record["settings"] == {
        "precision": "bf16-mixed",
        "batch_size": 64,
        "effective_batch_size": 64,
    }
    assert record["speedup"] > 1.5 and record["rows"][0]["projected_sec"] > 160
    assert len(EventAccumulator("tuned_tensorboard").Reload().Scalars("tune/speedup_so_far")) == 3

    main(["fit", "--config", "run.yaml", "--config", "tuned.yaml", "--trainer.max_epochs=1"])
    saved = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())
    names = [entry["class_path"].rpartition(".")[2] for entry in saved["trainer"]["callbacks"]]
    assert names == ["LearningRateMonitor", "BatchSizeFinder"]
    assert (saved["trainer"]["precision"], saved["trainer"]["accumulate_grad_batches"]) == (
        "bf16-mixed",
        1,
    )


@pytest.mark.slow
def test_a_plain_trainer_takes_the_result_and_the_model_is_as_it_was():
    model, own = Model(), Hooks(on_train_start=lambda *_: Path("ran").touch())
    before = weights(model)
    tuned = lit_optim.tune(
        model, Data().train_dataloader(), levers=["smaller micro-batch"], callbacks=own, **RUN
    )
    assert_identical(weights(model), before)
    assert not Path("ran").exists() and "without your Hooks" in str(tuned.report)
    trainer = pl.Trainer(**tuned | {"max_epochs": 1})
    trainer.fit(model, Data().train_dataloader())
    assert Path("ran").exists() and (trainer.global_step, trainer.accumulate_grad_batches) == (
        16,
        2,
    )


@pytest.mark.slow
def test_a_model_that_bfloat16_breaks_keeps_its_precision():
    tuned, found = verdicts("offset", ["precision"])
    assert found["precision bf16-mixed"].startswith("rejected: loss off by")
    assert tuned == RUN and "nothing is changed" in str(tuned.report)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["batchnorm", "contrastive"])
def test_micro_batches_that_change_the_loss_are_rejected(kind):
    options = {"accumulate_grad_batches": 2, "callbacks": [EarlyStopping("absent")]}
    tuned, found = verdicts(kind, ["smaller micro-batch", "larger micro-batch"], **options)
    assert found.keys() == {"batch 64 x 1", "batch 16 x 4"} and tuned.report.settings == {}
    assert all(verdict.startswith("rejected") for verdict in found.values())


@pytest.mark.slow
def test_a_crash_a_hang_and_a_lack_of_memory_each_cost_one_trial(monkeypatch):
    monkeypatch.setattr(search, "PATIENCE_SEC", 1)
    levers = ["precision", "smaller micro-batch", "fused optimizer", "threads"]
    _, found = verdicts("unreliable", levers)
    assert found["precision bf16-mixed"] == "failed: its process died, with status -6"
    assert found["batch 16 x 2"].startswith("failed: no answer")
    assert found["fused optimizer"] == "failed: out of memory"
    assert not any(
        verdict.startswith("failed") for key, verdict in found.items() if "thread" in key
    )


@pytest.mark.slow
def test_no_gain_and_a_short_run_change_nothing():
    tuned, found = verdicts("stubborn", ["smaller micro-batch", "compilation"], max_epochs=1)
    assert found == {
        "batch 16 x 2": "slower",
        "compile": "not tried: the run is too short to repay it",
    }
    assert tuned.report.overlay().endswith("{}\n")


@pytest.mark.slow
def test_the_budget_holds_and_a_script_needs_no_main_guard():
    script = (
        "import lit_optim, pytorch_lightning as pl, torch\n"
        "class Model(pl.LightningModule):\n"
        "    def training_step(self, batch): return self.net(batch).square().mean()\n"
        "    def configure_optimizers(self): return torch.optim.Adam(self.parameters())\n"
        "model = Model(); model.net = torch.nn.Linear(8, 8)\n"
        "loader = torch.utils.data.DataLoader(torch.randn(640, 8), 32)\n"
        "tuned = lit_optim.tune(model, loader, budget_sec=25, max_epochs=10**5, devices=1)\n"
        "pl.Trainer(**tuned | {'max_epochs': 1}).fit(model, loader)\n"
        "print('took', tuned.report.seconds)\n"
    )
    Path("script.py").write_text(script)
    output = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert output.count("took") == 1 and float(output.split()[-1]) < 28


@pytest.mark.slow
def test_a_run_that_fails_by_itself_shows_its_own_error(capsys):
    with pytest.raises(SystemExit):
        main(["tune", "--config", "peptide_quick", "--model.widht=3"])
    error = capsys.readouterr().err
    assert "widht" in error and "Traceback" not in error


def test_refusals():
    Path("run.yaml").write_text("mine")
    for options, cause in [
        ({"output": "run.yaml"}, "is not the tuner's"),
        ({"levers": ["turbo"]}, "no lever 'turbo'"),
        ({"budget_sec": 0}, "must be positive"),
        ({"train_dataloaders": (n for n in range(3))}, "cannot be sent"),
    ]:
        with pytest.raises(InputError, match=cause):
            lit_optim.tune(Model(), **options)


@pytest.mark.slow
def test_a_demanding_project():
    levers = ["channels-last", "loader workers"]
    report = lit_optim.tune(Demanding(), levers=levers, max_steps=10, accelerator="cpu").report
    assert [row.label for row in report.rows] == ["baseline", "channels-last"]
    assert report.rows[1].gradient_error < 1e-4 and report.facts.planned_samples == 160
