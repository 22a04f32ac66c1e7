import copy

import pytest
import torch
from torch import nn

from lit_optim.training import optimizers
from lit_optim.training.optimizers import CompositeOptimizer, Muon, warmup_cosine
from tests.helpers import assert_identical


def take_steps(parameters, optimizer_list, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(3):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizer_list:
            optimizer.step()


@pytest.mark.parametrize("bfloat16", [True, False])
@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_batched_muon_matches_torch(monkeypatch, bfloat16, adjust):
    monkeypatch.setattr(optimizers, "has_fast_bfloat16", lambda device: bfloat16)
    ours = [nn.Parameter(torch.zeros(shape)) for shape in [(8, 32), (8, 32), (32, 8)]]
    theirs = copy.deepcopy(ours)
    take_steps(ours, [Muon(ours, lr=0.1, adjust_lr_fn=adjust)])
    take_steps(theirs, [torch.optim.Muon(theirs, lr=0.1, adjust_lr_fn=adjust)])
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() < 0.05 * b.norm()


def test_composite_equals_its_parts_across_a_reload():
    def parts(parameters):
        return [Muon(parameters[:1]), torch.optim.AdamW(parameters[1:], fused=True)]

    apart = [nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))]
    together = copy.deepcopy(apart)
    separate, first = parts(apart), CompositeOptimizer(parts(together))
    take_steps(apart, separate)
    take_steps(together, [first])
    second = CompositeOptimizer(parts(together))
    second.load_state_dict(first.state_dict())
    for optimizer in (*separate, second):
        for group in optimizer.param_groups:
            group["lr"] = 0.5
    take_steps(apart, separate, seed=1)
    take_steps(together, [second], seed=1)
    assert_identical(together, apart)


def test_schedule():
    factors = [warmup_cosine(step, 10, 110) for step in (0, 9, 60, 110, 500)]
    assert factors == pytest.approx([0.1, 1, 0.505, 0.01, 0.01])
