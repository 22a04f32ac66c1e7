from dataclasses import dataclass

import pytest
import torch

from lit_optim.training.batches import count_batch, named_tensors

IDS = torch.ones(2, 4, dtype=torch.long)
MASK = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 0]])
LABELS = IDS.where(MASK == 1, -100)


@dataclass
class Text:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (torch.zeros(3, 5), (3, 0, 0)),
        ([torch.zeros(3, 5), torch.zeros(3, 2).long()], (3, 0, 0)),
        ({"image": torch.zeros(3, 1, 4, 4), "mask": torch.zeros(3, 4, 4).bool()}, (3, 0, 0)),
        ({"input_ids": IDS}, (2, 8, 8)),
        ({"input_ids": IDS, "labels": LABELS}, (2, 5, 8)),
        ({"labels": IDS, "input_ids": IDS, "attention_mask": MASK}, (2, 5, 8)),
        ({"src": IDS, "src_key_padding_mask": MASK == 0}, (2, 5, 8)),
        ((IDS, LABELS), (2, 5, 8)),
        (Text(IDS, MASK), (2, 5, 8)),
        ([("input_ids", IDS), ("attention_mask", MASK)], (2, 5, 8)),
        ({"weight": torch.tensor(1.0), "x": torch.zeros(3)}, (3, 0, 0)),
        (["some", "text", "only"], (0, 0, 0)),
    ],
)
def test_counts(batch, expected):
    assert tuple(map(int, count_batch(named_tensors(batch)))) == expected
