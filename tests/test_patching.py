import itertools

import pytest

from lit_optim.patching import Patches


class Owner:
    def calls(self):
        return []


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_wrappers_come_off_in_any_order(order):
    owner, patches = Owner(), [Patches() for _ in order]
    for n, patch in enumerate(patches):
        patch.wrap(owner, "calls", lambda inner, n=n: [*inner(), n])
    for done, n in enumerate(order, 1):
        patches[n].undo()
        assert owner.calls() == sorted(order[done:])
    assert vars(owner) == {}
