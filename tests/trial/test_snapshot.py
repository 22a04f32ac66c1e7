import queue
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from lit_optim.trial.snapshot import Snapshot
from tests.helpers import assert_identical, weights


def test_restores_in_place():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.helper = helper = SimpleNamespace(rng=np.random.default_rng(0), table=np.ones(2), log=[])
    model.stream = (n for n in range(5))
    before, parameter = weights(model), model[0].weight
    with Snapshot(model, device=torch.device("cpu")):
        drawn = (helper.rng.random(), torch.rand(()))
        model(torch.randn(4, 2)).sum().backward()
        nn.init.zeros_(parameter.requires_grad_(False))
        model.eval().append(nn.Linear(2, 2))
        helper.log.append(next(model.stream))
        helper.table += 1
    assert_identical(weights(model), before)
    assert model[0].weight is parameter and parameter.requires_grad and parameter.grad is None
    assert model.training and helper.log == [] and helper.table.tolist() == [1, 1]
    assert list(model.stream) == [0, 1, 2, 3, 4]
    assert (helper.rng.random(), torch.rand(())) == drawn


def test_leaves_a_queue_that_others_fill():
    owner = SimpleNamespace(inbox=queue.Queue())
    with Snapshot(owner):
        owner.inbox.put(1)
    assert owner.inbox.get_nowait() == 1
