"""Small projects, and ways to run them."""

import collections
import dataclasses
import multiprocessing
import os
import socket
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import BARE, DATA
from lit_optim.callbacks.base import Callback
from lit_optim.cli import main

LAST = "lightning_logs/version_0/checkpoints/last.ckpt"
ROOT = Path(__file__).parents[1]
accelerator = "cpu"  # the `device` fixture changes it
TINY_PEPTIDE = {
    "width": 40,
    "hidden": 16,
    "encoder_layers": 1,
    "core_layers": 1,
    "supervision_steps": 2,
    "latent_steps": 1,
    "warmup_steps": 2,
    "learning_rate": 1e-2,
}


def shared_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not in {DATA}; set LIT_OPTIM_DATA")
    return str(DATA / name)


def rows(count=64):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(1))
    return TensorDataset(x, x.sum(1, keepdim=True))


def loader(count=64, batch_size=8, **options):
    return DataLoader(rows(count), batch_size=batch_size, **options)


class Regressor(pl.LightningModule):
    def __init__(self, dropout=0.1):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 1))

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


class Record(pl.loggers.Logger):
    """A logger that keeps `values[key]` and `steps[key]`."""

    name, version = "record", 0

    def __init__(self):
        super().__init__()
        self.values, self.steps = {}, {}

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            self.values.setdefault(key, []).append(value)
            self.steps.setdefault(key, []).append(step)


class Hooks(Callback):
    """A callback made of functions, each taking the hook's own arguments."""

    def __init__(self, **hooks):
        vars(self).update(hooks)


def make_trainer(*callbacks, namespace=pl, **options):
    defaults = {**BARE, "accelerator": accelerator, "devices": 1, "num_sanity_val_steps": 0}
    if "max_steps" not in options:
        defaults["max_epochs"] = 1
    if "LOCAL_RANK" in os.environ:
        defaults |= {"strategy": "ddp", "devices": 2}
    if any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks):
        defaults["enable_checkpointing"] = True
    return namespace.Trainer(callbacks=list(callbacks), **defaults | options)


def weights(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def _as_rank(rank, port, folder, function, args):
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
    torch.set_num_threads(1)
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.save(function(*args), f"rank{rank}.pt")


def exit_codes_of_two_ranks(function, *args):
    """Runs `function`, in which `make_trainer` gives DDP on gloo. A hang gives None."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lit_optim.runs.lightning_cli", "torch._dynamo", "pytest"])
    processes = [
        context.Process(target=_as_rank, args=(rank, port, Path.cwd(), function, args))
        for rank in (0, 1)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(90)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def on_two_ranks(function, *args):
    """Each rank's result of `function`."""
    assert exit_codes_of_two_ranks(function, *args) == [0, 0]
    return [torch.load(f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]


class Cramped(Regressor):
    """Runs out of memory on batches above `limit`: in its forward pass, or half way back."""

    def __init__(self, limit, val_limit=None, backward=False, ranks=(0, 1), dropout=0.0):
        super().__init__(dropout)
        self.limit, self.val_limit = limit, val_limit or limit
        self.in_backward, self.ranks = backward, ranks

    def loss(self, batch):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        hidden = self.net[:-1](batch[0])
        limit = self.limit if self.training else self.val_limit
        if len(hidden) > limit and self.global_rank in self.ranks:
            hidden.register_hook(fail) if self.in_backward and self.training else fail()
        return nn.functional.mse_loss(self.net[-1](hidden), batch[1])


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8))
        self.critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, batch):
        real, noise = batch[0], torch.randn(len(batch[0]), 4, device=self.device)
        losses = (
            lambda: self.critic(self.generator(noise).detach()).mean() - self.critic(real).mean(),
            lambda: -self.critic(self.generator(noise)).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.critic, self.generator)]


def fitted(model, *callbacks, train=None, val=None, ckpt_path=None, **options):
    """The weights after a fit that starts from seed 0."""
    torch.manual_seed(0)
    train = loader() if train is None else train
    make_trainer(*callbacks, **options).fit(model, train, val, ckpt_path=ckpt_path)
    return weights(model)


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


NamedPair = collections.namedtuple("NamedPair", "x y")
BATCH_FORMS = {
    "tensor": lambda x, y: torch.cat([x, y], 1),
    "list": lambda x, y: [x, y],
    "dict": lambda x, y: {"x": x, "y": y},
    "dataclass": Pair,
    "namedtuple": NamedPair,
    "named pairs": lambda x, y: [("x", x), ("y", y)],
}


def small_flags(recipe):
    """For one quick step of a recipe. Any files that it needs are made."""
    small = ["--data.batch_size=2", "--trainer.max_steps=1", "--trainer.accelerator=cpu"]
    if recipe.startswith("gpt"):  # their real sizes are checked without training
        small += ["--model.depth=1", "--model.context=32", "--model.vocab_size=300"]
        small += ["--model.heads=2", "--model.kv_heads=1", "--data.length=32"]
    if recipe == "formula_vae_4060":
        small += ["--model.width=32", "--model.depth=1", "--model.latent=8"]
    if recipe == "gpt_sft":
        main(["fit", "--config", "gpt_quick", *small, "--trainer.default_root_dir=first"])
        Path("chats.jsonl").write_text('{"prompt": "ping", "answer": "pong"}\n' * 40)
        small += [f"--model.pretrained=first/{LAST}", "--data.train_path=chats.jsonl"]
    if recipe.endswith("distill"):
        first = [recipe.replace("distill", "quick"), "--trainer.default_root_dir=first"]
        main(["fit", "--config", *first, *small])
        small += [f"--model.teacher=first/{LAST}"]
    if recipe.startswith("latent"):
        from tests.models.latent_prompt.tiny import save_models  # slow to import

        small += [f"--model.models=[{save_models(Path())}/base]", "--data.eval_size=2"]
    return small
