from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_optim.training.loading import EvalLoader, shuffled_rows


@given(st.integers(1, 30), st.integers(1, 70))
def test_each_lap_holds_every_row_once_at_any_batch_size(size, batch):
    stream = torch.cat([shuffled_rows(size, 0, n * batch, batch) for n in range(3 * size)])
    assert torch.equal(stream, shuffled_rows(size, 0, 0, 3 * size * batch))
    assert (stream.view(-1, size).sort(1).values == torch.arange(size)).all()


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 4))
def test_ranks_share_evaluation_rows_evenly_and_once(size, batch, ranks):
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    loaders = [
        EvalLoader(
            SimpleNamespace(world_size=ranks, global_rank=rank, strategy=strategy),
            torch.clone,
            size,
            batch,
        )
        for rank in range(ranks)
    ]
    seen = torch.cat([rows for loader in loaders for rows in loader])
    assert sorted(seen[seen >= 0].tolist()) == list(range(size))
    assert len({len(loader) for loader in loaders}) == 1
