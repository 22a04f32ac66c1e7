import math

import torch

from lit_optim.tuning.probe import Outcome, deviation


def outcome(loss=1.0, large=1.0, small=1e-3, cancelled=1e-12):
    sizes = {"large": (large, 100), "small": (small, 100), "cancelled": (cancelled, 1)}
    return Outcome([loss], {name: torch.full((n,), value) for name, (value, n) in sizes.items()})


def test_a_broken_layer_counts_however_small_its_gradient():
    found = deviation(outcome(small=-1e-3), outcome())
    assert found.gradient > 0.4 and found.worst == "small"


def test_rounding_in_a_gradient_that_should_be_zero_does_not_count():
    assert deviation(outcome(cancelled=1e-9), outcome()).gradient < 1e-4


def test_nan_is_as_far_off_as_can_be():
    found = deviation(outcome(math.nan, large=math.nan), outcome())
    assert found.loss == found.gradient == math.inf
