from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_optim.training.loading import EvalLoader, GroupedRows, shuffled_rows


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


@given(st.integers(1, 8), st.integers(1, 300), st.integers(0, 5))
def test_batches_keep_to_a_token_budget_in_any_order_of_calls(count, budget, seed):
    lengths = torch.randint(1, 60, (8 * count,), generator=torch.Generator().manual_seed(seed))
    rows = GroupedRows(lengths, seed, count, budget)
    lap = [rows(number) for number in range(round(rows.batches_per_lap()))]
    assert sorted(torch.cat(lap).tolist()) == list(range(len(lengths)))
    assert all(
        len(x) <= count and (len(x) == 1 or len(x) * lengths[x].max() <= budget) for x in lap
    )
    assert torch.equal(GroupedRows(lengths, seed, count, budget)(99), rows(99))
