import copy
import inspect
import json
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_optim.callbacks import Compile, Doctor
from lit_optim.diagnosis.module_calls import SLOT
from lit_optim.hardware.device import has_fast_bfloat16
from tests.helpers import (
    GAN,
    Hooks,
    Record,
    Regressor,
    assert_identical,
    fitted,
    loader,
    on_two_ranks,
)


class Model(Regressor):
    """`step(self, x, y)` gives the loss. Other keywords become submodules."""

    def __init__(self, step=lambda self, x, y: self.net(x).mean(), **modules):
        super().__init__()
        self.step, self.kept = step, []
        for name, module in modules.items():
            setattr(self, name, module)

    def loss(self, batch):
        return self.step(self, *batch)


def data(wait=0.0, count=16):
    for batch in list(loader(8 * count)):
        if wait:  # even sleep(0) gives the core away, which would count as a wait for data
            time.sleep(wait)
        yield batch


def examine(model, *callbacks, train=None, **options):
    doctor = Doctor(steps=10)
    fitted(model, *callbacks, doctor, train=train or data(), **options)
    return {finding.kind: finding for finding in doctor.findings}


def only(kind, found):
    assert list(found) == [kind]
    assert found[kind].evidence and found[kind].fix
    return found[kind]


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.012)
        return gradient


@pytest.mark.parametrize("manual", [False, True])
def test_each_phase_gets_its_own_time_and_they_sum_to_the_wall(manual):
    class Slow(Regressor):
        automatic_optimization = not manual

        def on_after_batch_transfer(self, batch, _):
            time.sleep(0.006)
            return batch

        def training_step(self, batch):
            loss = Sleep.apply(self.loss(batch))
            time.sleep(0.01)
            if not manual:
                return loss
            self.manual_backward(loss)
            return self.optimizers().step()

        def on_before_optimizer_step(self, _):
            time.sleep(0.014)

        def on_train_batch_end(self, *_):
            time.sleep(0.016)

    model, doctor, logger, ends = Slow(), Doctor(steps=10), Record(), []
    model.net[1].register_forward_hook(lambda *_: time.sleep(0.008))
    before = Hooks(on_train_batch_end=lambda *_: ends.append(time.perf_counter()))
    after = Hooks(on_train_batch_end=before.on_train_batch_end)
    fitted(model, before, doctor, after, train=data(0.004), logger=logger)
    slept = dict(zip(doctor.times_ms, range(4, 18, 2), strict=True))
    assert list(slept) == [
        "data",
        "transfer",
        "forward",
        "loss",
        "backward",
        "optimizer",
        "overhead",
    ]
    for phase, ms in doctor.times_ms.items():
        assert ms >= slept[phase] and logger.values[f"time/{phase}_ms"] == [ms]
    wall = sum(ends[2 * n] - ends[2 * n - 1] for n in range(4, 14)) / 10
    assert sum(doctor.times_ms.values()) == pytest.approx(1000 * wall, rel=0.03)


def test_validation_is_not_part_of_a_step():
    model, doctor = Regressor(), Doctor(steps=10)
    model.on_validation_epoch_end = lambda: time.sleep(0.3)
    fitted(model, doctor, val=loader(), max_epochs=2)
    assert sum(doctor.times_ms.values()) < 30


def test_input_bound():
    assert only("input_bound", examine(Model(), train=data(0.03))).gain > 0.5


@pytest.mark.parametrize("same", [lambda x: x, torch.clone])
def test_duplicate_forward(same):
    def step(self, x, y):
        with torch.no_grad():
            self.log("mean", self.net(same(x)).mean())
        return self.net(x).mean()

    finding = only("duplicate_forward", examine(Model(step)))
    assert finding.evidence.startswith("net runs again") and finding.gain > 0


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.detach().cpu(),
        lambda x: 1 if x.sum() > 0 else 0,
        lambda x: x[x > 0],
        lambda x: f"{x.sum():.2f}",
    ],
)
def test_host_sync_names_file_and_line(read):
    model = Model(lambda self, x, y: (read(x), self.net(x).mean())[1])
    evidence = only("host_sync", examine(model)).evidence
    assert f"{__file__}:{inspect.getsourcelines(read)[1]} (1 a step)" in evidence
    assert "item" not in vars(torch.Tensor)


def tokens(lengths, key):
    for _ in range(16):
        ids = torch.randint(9, (len(lengths), 20))
        real = torch.arange(20) < torch.tensor(lengths)[:, None]
        yield {"input_ids": ids, key: real if key == "attention_mask" else ids.where(real, -100)}


@pytest.mark.parametrize("key", ["attention_mask", "labels"])
def test_padding(key):
    model = Model(lambda self, *_: self.net(torch.randn(4, 8)).mean())
    assert "60%" in only("padding", examine(model, train=tokens([20, 4, 4, 4], key))).evidence
    assert examine(model, train=tokens([20, 19], key)) == {}


def test_an_ignored_prompt_is_not_padding():
    model = Model(lambda self, *_: self.net(torch.randn(4, 8)).mean())
    prompts = (batch | {"labels": batch["labels"].flip(1)} for batch in tokens([4, 4], "labels"))
    assert examine(model, train=prompts) == {}


def test_recompilation():
    def fit(dynamic):
        torch.compiler.reset()
        growing = ((torch.randn(2 + min(n, 4), 8), None) for n in range(16))
        return examine(Model(), Compile(backend="eager", dynamic=dynamic), train=growing)

    assert "4 of 14 steps" in only("recompilation", fit(False)).evidence
    assert fit(None) == {}


@pytest.mark.parametrize("start_step", [0, 3, 8])
@pytest.mark.parametrize("through_forward", [False, True])
def test_it_causes_no_compilation(start_step, through_forward):
    class Breaks(Model):
        def forward(self, x):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.net(x)

    def graphs(*callbacks):
        torch.compiler.reset()
        model = Breaks(
            lambda s, x, y: (s if through_forward else s.net)(x).mean(), first=nn.Linear(8, 8)
        )
        compiler = Compile(backend="eager", start_step=start_step)
        fitted(model, compiler, *callbacks, train=data(count=18))
        return compiler.graphs

    assert graphs(Doctor(steps=10)) == graphs()


@pytest.mark.skipif(not has_fast_bfloat16(torch.device("cpu")), reason="needs bfloat16 hardware")
def test_full_precision():
    def fit(**options):
        model = Model(lambda self, x, y: self.net(x).mean(), net=nn.Linear(512, 512))
        return examine(model, train=iter([(torch.randn(2048, 512), None)] * 16), **options)

    assert "bf16-mixed" in only("full_precision", fit()).fix
    assert fit(precision="bf16-mixed") == {}


def test_no_gradient():
    model = Model(forgotten=nn.Linear(2, 2), frozen=nn.Linear(2, 2).requires_grad_(False))
    assert only("no_gradient", examine(model)).evidence.endswith(
        "forgotten.weight, forgotten.bias."
    )


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
def test_eval_mode_from_the_start_or_after_the_window():
    assert "net.2" in only("eval_mode", examine(Model().eval())).evidence
    late = Hooks(on_train_epoch_end=lambda _, module: module.eval())
    only("eval_mode", examine(Model(), late, train=loader(256), max_epochs=2))


@pytest.mark.parametrize(
    "keep", [lambda loss: loss, lambda _: torch.ones(2**14), lambda _: b"1" * 2**25]
)
def test_memory_growth(keep):
    def step(self, x, y):
        self.kept.append(keep(loss := self.net(x).mean()))
        return loss

    only("memory_growth", examine(Model(step)))


def recurrent(self, x, y):
    state = x.new_zeros(len(x), 8)
    for _ in range(3):
        state = self.cell(x, state)
    return self.net(self.lstm(state[:, None])[0]).mean()


def siamese(self, x, y):
    return (self.net(x[:4]) - self.net(x[4:])).mean() + self.net(self.tied(self.tied(x))).mean()


def distilled(self, x, y):
    self.kept.append((loss := (self.net(x) - self.teacher(x)).mean()).detach())
    self.log("loss", loss, prog_bar=True)
    return loss + nn.functional.one_hot((y[:, 0] > 0).long(), 2).sum()


HEALTHY = {
    "plain": Model,
    "recurrent": lambda: Model(recurrent, cell=nn.GRUCell(8, 8), lstm=nn.LSTM(8, 8)),
    "shared weights": lambda: Model(siamese, tied=nn.Linear(8, 8)),
    "gan": GAN,
    "checkpointed": lambda: Model(lambda s, x, y: checkpoint(s.net, x, use_reentrant=False).mean()),
    "reentrant": lambda: Model(
        lambda s, x, y: checkpoint(s.net, x.requires_grad_(), use_reentrant=True).mean()
    ),
    "frozen teacher": lambda: Model(
        distilled, teacher=nn.TransformerEncoderLayer(8, 2, 8).eval().requires_grad_(False)
    ),
}


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_raise_nothing_and_train_the_same(name):
    doctor = Doctor(steps=10)
    model = HEALTHY[name]()
    plain = fitted(copy.deepcopy(model), train=data())
    result = fitted(model, doctor, train=data())
    assert doctor.times_ms and doctor.findings == []
    assert_identical(result, plain)


def slow_rank(wait):
    model = Model(lambda s, x, y: (time.sleep(wait * s.global_rank + 0.02), s.net(x).mean())[1])
    model.register_buffer("shared_by_ddp", torch.ones(1))
    return examine(model)


def with_and_without_a_straggler():
    return slow_rank(0.05), slow_rank(0)


def test_straggler():
    for planted, healthy in on_two_ranks(with_and_without_a_straggler):
        assert only("straggler", planted).evidence.startswith("rank 1 ")
        assert healthy == {}


def test_reports_in_rank_order_then_leaves_nothing_attached(capsys):
    def check(trainer, module, batch, index):
        if index == 15:
            assert "training_step" not in vars(trainer.strategy)
            assert not any(vars(part).get(SLOT) for part in module.modules())

    model = Model(lambda s, x, y: s.net(x).mean() * x.max().item(), unused=nn.Linear(2, 2))
    torch._dynamo.utils.counters.clear()
    logger, doctor = TensorBoardLogger("."), Doctor(steps=10, trace=True)
    fitted(model, doctor, Hooks(on_train_batch_start=check), train=data(0.01, 20), logger=logger)
    report = json.loads(Path(logger.log_dir, "doctor.json").read_text())
    assert [f["kind"] for f in report["findings"]] == ["no_gradient", "input_bound", "host_sync"]
    assert "2. input_bound (saves about" in capsys.readouterr().out
    assert "doctor/text_summary" in EventAccumulator(logger.log_dir).Reload().Tags()["tensors"]
    assert "aten::addmm" in Path(logger.log_dir, "doctor_trace_rank_0.json").read_text()


@pytest.mark.parametrize("steps", [1, 3, 6])
def test_a_short_run_still_gets_its_report(steps):
    doctor = Doctor()
    fitted(Regressor(), doctor, max_steps=steps)
    assert doctor.times_ms["backward"] > 0


@pytest.mark.gpu
def test_device_events_time_a_gpu():
    doctor = Doctor()
    model = Model(net=nn.Sequential(nn.Linear(8, 8192), nn.Linear(8192, 8192)))
    fitted(model, doctor, train=loader(2**16, 2048), accelerator="cuda", devices=1)
    assert doctor.times_ms["backward"] > doctor.times_ms["forward"] > doctor.times_ms["loss"]
