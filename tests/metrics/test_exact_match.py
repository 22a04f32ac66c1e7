import doctest

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_optim.errors import InputError
from lit_optim.metrics import SequenceExactMatch, exact_match

STOP = 2


def rows(length):
    return st.lists(st.integers(0, 3), min_size=length, max_size=length)


def cut(row):
    return row[: row.index(STOP) + 1] if STOP in row else row


@given(st.data(), st.integers(1, 6), st.integers(1, 6))
def test_equals_a_plain_loop_however_the_rows_are_batched(data, predicted_length, target_length):
    pairs = data.draw(st.lists(st.tuples(rows(predicted_length), rows(target_length)), min_size=1))
    counts, metric = [0] * 4, SequenceExactMatch(STOP)
    for predicted, target in pairs:
        right = sum(a == b for a, b in zip(cut(predicted), cut(target), strict=False))
        counts[min(3, len(cut(target)) - right)] += 1
    for batch in filter(None, (pairs[:2], pairs[2:])):
        metric.update(*map(torch.tensor, zip(*batch, strict=True)))
    expected = [counts[0] / len(pairs), *counts[1:]]
    assert [value.item() for value in metric.compute().values()] == pytest.approx(expected)


@pytest.mark.parametrize("pad", [0, STOP])
def test_padding_prompts_and_empty_rows_are_not_counted(pad):
    target = torch.tensor([[-100, 5, STOP, pad], [-100, -100, -100, -100], [5, 6, STOP, pad]])
    predicted = torch.tensor([[STOP, 5, STOP, 7], [1, 1, 1, 1], [5, 6, 7, pad]])
    result = SequenceExactMatch(STOP, pad)(torch.eye(8)[predicted], target)
    assert (result["exact_match"], result["errors_1"]) == (0.5, 1)


def test_unequal_numbers_of_rows_are_refused():
    with pytest.raises(InputError, match="must both be"):
        SequenceExactMatch().update(torch.ones(1, 3).long(), torch.ones(2, 3).long())


def test_the_example():
    assert doctest.testmod(exact_match) == (0, 3)
