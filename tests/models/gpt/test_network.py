import math

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

from lit_optim import generate
from lit_optim.models.gpt import GPT, loss
from lit_optim.models.gpt.batches import Batch
from lit_optim.models.gpt.network import capped
from tests.helpers import ROOT

SHAPE = {"depth": 2, "width": 32, "heads": 4, "kv_heads": 2, "vocab_size": 300, "context": 32}


def randomized(**changes):
    model = GPT(**SHAPE | changes)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model


def batch_of(tokens):
    return Batch(tokens[:, :-1], tokens[:, 1:], None, tokens[:, 1:].numel(), tokens.shape[1] - 1)


def size(**settings):
    with torch.device("meta"):
        return sum(weight.numel() for weight in GPT(**settings).parameters())


def test_the_presets_have_their_sizes():
    def recipe(name):
        text = (ROOT / "configs" / f"gpt_{name}.yaml").read_text()
        return size(**yaml.safe_load(text)["model"]["init_args"])

    assert (size(depth=12), recipe("d12")) == (185_597_952, 178_520_064)
    assert [round(recipe(f"classic_{name}") / 1e6, 2) for name in ("small", "large")] == [
        6.83,
        70.37,
    ]
    assert size(depth=5) < size(depth=9)


def test_the_first_loss_is_that_of_a_uniform_guess():
    total = GPT(**SHAPE).nats(batch_of(torch.randint(300, (2, 9))))[2]
    assert total.item() / 16 == pytest.approx(math.log(300))


def test_equals_the_formulas_written_out():
    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def turned(x):
        pairs = torch.complex(x[..., :4], x[..., 4:])
        angles = torch.arange(9)[:, None, None] / 10_000 ** (torch.arange(4) / 4)
        pairs = pairs * torch.polar(torch.ones(()), -angles)
        return norm(torch.cat([pairs.real, pairs.imag], -1))

    network, tokens = randomized().network, torch.randint(300, (9,))
    x = norm(network.embedding(tokens))
    for block in network.blocks:
        q, k, v = (part(norm(x)).view(9, -1, 8) for part in (block.query, block.key, block.value))
        scores = torch.einsum("ihd,jhd->hij", turned(q), turned(k).repeat_interleave(2, 1)) / 8**0.5
        weights = (scores + torch.full((9, 9), -math.inf).triu(1)).softmax(-1)
        x = x + block.out(
            torch.einsum("hij,jhd->ihd", weights, v.repeat_interleave(2, 1)).flatten(1)
        )
        x = x + block.mlp[2](block.mlp[0](norm(x)).relu() ** 2)
    expected = 15 * (network.head(norm(x)) / 15).tanh()
    torch.testing.assert_close(network(tokens[None])[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["modern", "classic"])
def test_cached_decoding_equals_uncached(architecture, device):
    network = randomized(architecture=architecture).to(device)
    options = {"max_new_tokens": 20, "num_samples": 2, "seed": 0, "return_log_probs": True}
    cached, plain = (
        generate(network, [[1, 2, 3, 4], [5]], use_cache=flag, **options) for flag in (True, False)
    )
    torch.testing.assert_close(cached, plain, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("cap", [15.0, None])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_chunked_loss_has_the_plain_gradients(cap, autocast, device, monkeypatch):
    for name in ("CPU_CHUNK_LOGITS", "GPU_CHUNK_LOGITS"):
        monkeypatch.setattr(loss, name, 1)
    inputs = [torch.randn(rows, 16, device=device, requires_grad=True) for rows in (300, 50)]
    targets = torch.randint(50, (300,), device=device)
    targets[::7] = -100
    with torch.autocast(device.type, torch.bfloat16, autocast):
        nats, total = loss.HeadLoss(cap)(*inputs, targets)
        expected = F.cross_entropy(capped(F.linear(*inputs), cap), targets, reduction="none")
    torch.testing.assert_close(nats, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(3 * value, inputs) for value in (total, expected.sum())]
    torch.testing.assert_close(*gradients, atol=0.5 if autocast else 1e-3, rtol=0.01)


def test_checkpointing_changes_no_gradient():
    model, batch = randomized(), batch_of(torch.randint(300, (2, 9)))
    plain = torch.autograd.grad(model.nats(batch)[2], [*model.parameters()])
    model.network.checkpointing = True
    torch.testing.assert_close(
        torch.autograd.grad(model.nats(batch)[2], [*model.parameters()]), plain
    )


def test_a_packed_step_reads_nothing_back():
    with torch.device("meta"):
        model, tokens = GPT(**SHAPE), torch.zeros(2, 8, dtype=torch.long)
        model.nats(Batch(tokens, tokens, tokens.int(), 5, 2.5))[2].backward()
    assert model.network.head.weight.grad.is_meta
