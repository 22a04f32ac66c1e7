import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_optim.hardware.flops import FlopCounter


def flops(function):
    with FlopCounter() as counter:
        function().sum().backward()
    assert not counter.uncounted
    return counter.flops


def test_recomputation_is_not_counted():
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    x = torch.randn(5, 8, requires_grad=True)
    assert flops(lambda: net(x)) == 3 * 2 * (2 * 5 * 8 * 8)
    assert flops(lambda: checkpoint(net, x, use_reentrant=False)) == flops(lambda: net(x))


def test_cpu_attention_and_lstm_are_counted():
    q = torch.randn(2, 3, 5, 8, requires_grad=True)
    assert flops(lambda: F.scaled_dot_product_attention(q, q, q)) == flops(lambda: q @ q.mT @ q)
    lstm, x = nn.LSTM(8, 16), torch.randn(5, 2, 8)
    assert flops(lambda: lstm(x)[0]) == 3 * 2 * 5 * 2 * 4 * 16 * (8 + 16)


def test_heavy_work_without_a_formula_is_reported():
    with FlopCounter() as counter:
        nn.Bilinear(4, 4, 4)(*torch.randn(2, 3, 4))
    assert counter.uncounted == {"aten._trilinear"}
