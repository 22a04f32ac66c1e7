import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_optim.training.batches import named_tensors
from lit_optim.training.splitting import CannotSplit, halves, join
from tests.helpers import BATCH_FORMS


@given(st.integers(2, 9), st.sampled_from(sorted(BATCH_FORMS)))
def test_halves_keep_their_form_and_join_to_the_whole(size, form):
    batch = BATCH_FORMS[form](torch.randn(size, 3), torch.randn(size, 1))
    parts, sizes = zip(*halves(batch), strict=True)
    assert sum(sizes) == size and {type(part) for part in parts} == {type(batch)}
    columns = zip(*(named_tensors(item) for item in (batch, *parts)), strict=True)
    for (_, whole), *pieces in columns:
        assert torch.equal(join([piece for _, piece in pieces], sizes), whole)


def test_lists_with_an_entry_for_each_sample_are_cut_too():
    batch = {
        "x": torch.ones(3),
        "text": ["a", "b", "c"],
        "boxes": [torch.ones(n) for n in (1, 2, 5)],
    }
    second = halves(batch | {"task": "qa"})[1][0]
    assert (second["text"], second["task"]) == (["b", "c"], "qa")
    assert [len(boxes) for boxes in second["boxes"]] == [2, 5]


@pytest.mark.parametrize(
    "batch",
    [
        {"nodes": torch.ones(9, 3), "edges": torch.ones(2, 20)},
        (torch.ones(6, 4), torch.ones(6, 4)),
        (torch.ones(4, 3), object()),
        ["only", "text"],
    ],
    ids=["graph", "time first", "unknown object", "no tensor"],
)
def test_refuses_what_it_would_cut_wrongly(batch):
    with pytest.raises(CannotSplit, match="pass `split`"):
        halves(batch, expected=4)


def test_a_detection_batch_is_cut_by_image():
    images = tuple(torch.ones(3, 4, 4) for _ in range(5))
    targets = tuple({"boxes": torch.ones(n, 4)} for n in range(5))
    (first, _), (second, size) = halves((images, targets))
    assert (len(first[0]), size) == (2, 3)
    assert [len(target["boxes"]) for target in second[1]] == [2, 3, 4]
