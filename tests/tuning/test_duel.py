import random

import pytest

from lit_optim.tuning.duel import Duel


def wins(gain, noise, duels=200):
    """The share of duels won, on a machine whose speed also drifts."""
    dice, speed = random.Random(0), [1.0]

    def rate(factor):
        speed[0] *= dice.lognormvariate(0, 0.01)
        return factor * speed[0] * dice.lognormvariate(0, noise)

    results = [
        Duel().play(lambda: rate(1), lambda: rate(gain), lambda _: True) for _ in range(duels)
    ]
    return sum(duel.won for duel in results) / duels


@pytest.mark.parametrize("noise", [0.0, 0.03, 0.15])
def test_noise_rarely_wins_and_a_real_gain_nearly_always_does(noise):
    assert wins(1.0, noise) < 0.1
    assert wins(0.9, noise) < 0.03
    assert wins(1.15, noise) > 0.9
