import pytest
import torch
from torch import nn

from lit_optim.errors import InputError
from lit_optim.hardware.graphs import Replayer

pytestmark = pytest.mark.gpu


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight

    def forward(self, x, scale=1):
        y = self.second(self.first(x).tanh()) * scale
        return {"y": y, "best": y.argmax(-1)}


def test_outputs_and_gradients_are_the_usual_ones_and_outlive_later_calls():
    model = Tied().cuda()
    replayer = Replayer(model)

    def run(call):
        torch.manual_seed(0)
        model.requires_grad_().zero_grad()
        seen = []
        for step in range(24):
            model.first.bias.requires_grad_(step < 16)
            x = torch.randn(2 + step % 2, 4, device="cuda", requires_grad=True)
            result = call(call(x)["y"], scale=2) if step % 3 else call(x)
            result["y"].square().sum().backward()
            seen.append((result, x.grad))
        return seen, [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(run(lambda *a, **k: replayer(model.forward, *a, **k)), run(model))
    assert len(replayer.recordings) == 4


def test_what_a_replay_would_get_wrong_is_refused():
    model, x = nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    replayer = Replayer(model)
    for _ in range(3):
        loss = replayer(model.forward, x).sum()
        loss.backward(retain_graph=True)
    with pytest.raises(InputError, match="one backward pass"):
        loss.backward()
    with pytest.raises(InputError, match="given a Tensor"):
        replayer(model.forward, x.cpu())


def test_reading_a_value_back_is_named_and_the_device_stays_usable():
    model, x = nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
    replayer = Replayer(model)
    with pytest.raises(InputError, match="cannot be replayed"):
        for _ in range(3):
            replayer(lambda x: model(x) * x.sum().item(), x)
    assert torch.rand(4, device="cuda").sum() > 0
