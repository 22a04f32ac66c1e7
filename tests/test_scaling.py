"""Each model's smallest recipe, on two ranks and on one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from lightning.pytorch import Callback

from lit_optim.cli import main
from lit_optim.models.gpt import GPT
from lit_optim.runs.arguments import recipes
from lit_optim.training.batches import named_tensors
from tests.helpers import ROOT, TINY_PEPTIDE, on_two_ranks, small_flags
from tests.models.latent_prompt.tiny import save_models

pytestmark = pytest.mark.slow
LAST = "lightning_logs/version_0/checkpoints/last.ckpt"
SMALL = {
    "peptide_quick": [f"--model.{k}={v}" for k, v in TINY_PEPTIDE.items()] + ["--data.eval_size=5"],
    "peptide_real": ["--model.width=8", "--model.beams=4", "--data.eval_size=5"],
    "gpt_quick": ["--model.depth=1", "--model.vocab_size=300", "--data.val_fraction=0.001"],
    "formula_vae_quick": ["--model.width=32", "--model.depth=1", "--data.eval_batch_size=300"],
    "latent_prompt": ["--model.models=[base]", "--model.depth=1", "--data.eval_size=5"],
}
TWO = ["--trainer.devices=2", "--trainer.strategy=ddp"]


class Witness(Callback):
    """Notes the batches. The VAE's noise is switched off."""

    seen = None

    def on_train_start(self, trainer, module):
        Witness.seen, self.noise, torch.randn_like = [], torch.randn_like, torch.zeros_like

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append(repr([x.tolist() for _, x in named_tensors(batch)]))
        if os.environ.get("STOP_AT") == str(trainer.global_step + 1):
            trainer.should_stop = True

    def on_train_end(self, trainer, module):
        torch.randn_like = self.noise
        state = trainer.optimizers[0].state.values()
        Witness.result = {
            "weights": module.state_dict(),
            "scores": {k: float(v) for k, v in trainer.callback_metrics.items() if "val/" in k},
            "seen": self.seen,
            "state": sum(value.numel() for each in state for value in each.values()),
        }


def fit(recipe, *flags, stop_at=0):
    os.environ["STOP_AT"] = str(stop_at)
    common = ["--trainer.max_steps=4", "--trainer.precision=32-true", "--data.batch_size=2"]
    common += ["--trainer.accelerator=cpu", "--trainer.callbacks=tests.test_scaling.Witness"]
    common += ["--trainer.val_check_interval=4", "--trainer.check_val_every_n_epoch=null"]
    main(["fit", "--config", recipe, *SMALL[recipe], *common, *flags])
    return sys.modules["tests.test_scaling"].Witness.result


def stopped(*args):
    return fit(*args, stop_at=2)


@pytest.mark.parametrize("recipe", SMALL)
def test_two_ranks_equal_one_and_resume_on_one(recipe):
    save_models(Path())
    double = ["--trainer.accumulate_grad_batches=2", "--trainer.val_check_interval=8"]
    one = fit(recipe, *double, "--trainer.default_root_dir=one")
    ranks = on_two_ranks(fit, recipe, *TWO, "--trainer.default_root_dir=two")
    assert [x for pair in zip(*(rank["seen"] for rank in ranks), strict=True) for x in pair] == one[
        "seen"
    ]
    assert len(set(one["seen"])) == 8
    for rank in ranks:
        torch.testing.assert_close(rank["weights"], one["weights"], atol=2e-4, rtol=1e-3)
        assert rank["scores"] == pytest.approx(one["scores"], rel=2e-3)
        assert rank["scores"]

    shards = on_two_ranks(stopped, recipe, "--config=sharded", "--trainer.devices=2")
    assert sum(shard["state"] for shard in shards) == one["state"]
    assert max(shard["state"] for shard in shards) < 0.8 * one["state"]
    resumed = fit(recipe, *double, "--ckpt_path=last")
    assert resumed["seen"] == one["seen"][4:]
    torch.testing.assert_close(resumed["weights"], one["weights"], atol=2e-4, rtol=1e-3)


def test_a_sharded_run_sizes_its_batch_and_resumes():
    finder = {"class_path": "lit_optim.callbacks.BatchSizeFinder"}
    finder["init_args"] = {"objective": "largest", "max_batch_size": 4}
    flags = ["gpt_quick", "--trainer.devices=2", f"--trainer.callbacks+={json.dumps(finder)}"]
    whole, _ = on_two_ranks(fit, *flags, *TWO, "--trainer.default_root_dir=two")
    flags.insert(1, "--config=sharded")
    on_two_ranks(stopped, *flags)
    for resumed in on_two_ranks(fit, *flags, "--ckpt_path=last"):
        assert len(resumed["seen"]) == 2
        torch.testing.assert_close(resumed["weights"], whole["weights"], atol=2e-4, rtol=1e-3)


def short_of_memory_on_one_rank(*flags):
    step = GPT.training_step

    def cramped(self, batch):
        if self.global_rank and len(batch.targets) > 2:
            raise torch.OutOfMemoryError
        return step(self, batch)

    with mock.patch.object(GPT, "training_step", cramped):
        return fit(*flags)


def test_sharded_trials_leave_no_rank_waiting():
    finder = {
        "class_path": "lit_optim.callbacks.BatchSizeFinder",
        "init_args": {"max_batch_size": 8},
    }
    flags = [
        "--config=sharded",
        "--trainer.devices=2",
        f"--trainer.callbacks+={json.dumps(finder)}",
    ]
    first, second = on_two_ranks(short_of_memory_on_one_rank, "gpt_quick", *flags)
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)


def eagerly(*args):
    with torch.compiler.set_stance("force_eager"):
        main(list(args))


@pytest.mark.parametrize("recipe", [name for name in recipes() if name not in SMALL])
def test_every_recipe_runs_under_ddp(recipe):
    flags = [
        *small_flags(recipe),
        "--trainer.max_steps=2",
        "--config=multi_gpu",
        "--trainer.devices=2",
    ]
    on_two_ranks(eagerly, "fit", "--config", recipe, *flags)
    assert torch.load(LAST, mmap=True)["global_step"] == 2


def test_a_torchrun_job_on_two_nodes_survives_a_killed_worker():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    saver = {"class_path": "lit_optim.callbacks.LastCheckpoint", "init_args": {"every_n_steps": 5}}
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    command += [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    ]
    command += ["-m", "lit_optim", "fit", "--config=peptide_quick", *SMALL["peptide_quick"]]
    command += ["--ckpt_path=last", "--trainer.num_nodes=2", "--trainer.devices=1"]
    command += ["--trainer.accelerator=cpu", "--trainer.strategy=ddp", "--trainer.max_steps=150"]
    command += ["--data.batch_size=4", f"--trainer.callbacks=[{json.dumps(saver)}]"]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # as in docs/scaling.md
        "PYTHONPATH": str(ROOT),
    }
    with Path("log").open("w") as log:
        nodes = [
            subprocess.Popen(command, env=environment, stdout=log, stderr=log) for _ in range(2)
        ]
    try:
        deadline = time.monotonic() + 240
        while not Path(LAST).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        psutil.Process(nodes[1].pid).children()[0].send_signal(signal.SIGKILL)
        assert torch.load(LAST)["global_step"] < 150
        assert [node.wait(240) for node in nodes] == [0, 0], Path("log").read_text()[-3000:]
    finally:
        for node in nodes:
            node.terminate()
    assert "Restoring states from the checkpoint" in Path("log").read_text()
    assert torch.load(LAST)["global_step"] == 150
    assert os.listdir("lightning_logs") == ["version_0"]  # noqa: PTH208
