from hypothesis import given
from hypothesis import strategies as st

from lit_optim.trial.search import Search
from lit_optim.trial.steps import OUT_OF_MEMORY, Trial


def search(rate=float, limit=10**9, allowed=range(1, 8193), **options):
    def run(size, timed):
        if size > limit:
            return Trial(size, failure=OUT_OF_MEMORY)
        return Trial(size, 1000 + size, [rate(size)], took_sec=size / 100)

    defaults = {"fastest": False, "limit_bytes": 10**9, "headroom": 0.15, "budget_sec": 10**9}
    return Search(run, allowed, **defaults | options)


@given(st.integers(1, 6000), st.booleans())
def test_the_largest_size_ran_and_has_headroom(limit, fastest):
    found = search(limit=limit, fastest=fastest)
    size = found.find()
    assert not found.trials[size].failure
    assert 0.75 * limit - 1 <= size <= 0.85 * limit + 1


@given(st.integers(8, 6000))
def test_a_measured_limit_is_never_crossed(room):
    found = search(limit_bytes=1000 + room)
    assert 0.9 * room - 1 <= found.find() <= max(found.trials) <= room


@given(st.integers(1, 500), st.integers(50, 5000))
def test_the_rate_is_near_the_best_of_a_sweep(overhead, cache):
    def rate(size):
        return size / (overhead + size + size**2 / cache)

    assert rate(search(rate, fastest=True).find()) >= 0.9 * max(map(rate, range(1, 8193)))


def test_prefers_the_smallest_of_equals_and_stops_on_the_plateau():
    found = search(lambda size: min(size, 64) + size / 1000, fastest=True)
    assert (found.find(), max(found.trials)) == (64, 256)


@given(st.integers(1, 2000), st.integers(1, 300))
def test_a_held_batch_is_divided_exactly(effective, limit):
    divisors = [size for size in range(1, effective + 1) if effective % size == 0]
    size = search(limit=limit, allowed=divisors).find()
    assert size in divisors and size <= limit


def test_keeps_to_its_budget():
    found = search(budget_sec=2)
    assert found.find() == 64 and found.spent_sec <= 2 and found.out_of_time
