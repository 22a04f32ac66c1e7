import pytest
import torch
import torch.nn.functional as F

from lit_optim.hardware.kernels import attend, dropout


def test_attention_equals_the_fused_kernel():
    query, key, value = torch.randn(3, 2, 4, 7, 8)
    mask = F.pad(torch.rand(2, 1, 1, 6) > 0.5, (1, 0), value=True)
    expected = F.scaled_dot_product_attention(query, key, value, mask)
    torch.testing.assert_close(attend(query, key, value, mask), expected)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_unbiased_independent_and_seeded(p):
    x = torch.ones(401, 499)
    torch.manual_seed(3)
    first, second = dropout(x, p), dropout(x, p)
    assert (first == 0).float().mean() == pytest.approx(p, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.01)
    for a, b in ((first, second), (first[:, 1:], first[:, :-1])):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(p * p, abs=0.005)
    torch.manual_seed(3)
    assert torch.equal(dropout(x, p), first)


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("queries", [1, 3])
def test_attention_with_shared_keys_equals_the_fused_kernel(rows, masked, queries):
    query, (key, value) = torch.randn(rows, 6, queries, 8), torch.randn(2, rows, 2, 20, 8)
    mask = F.pad(torch.rand(rows, 1, 1, 19) > 0.5, (1, 0), value=True) if masked else None
    expected = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    torch.testing.assert_close(attend(query, key, value, mask), expected)
    with torch.autocast("cpu"):
        rounded = attend(*(x.bfloat16() for x in (query, key, value)), mask)
    torch.testing.assert_close(rounded, expected.bfloat16(), atol=0.05, rtol=0)
