"""Is one trial faster than another, beyond the noise?"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

MIN_GAIN = 1.03
MIN_ROUNDS, MAX_ROUNDS = 2, 60


@dataclass
class Duel:
    """Rates from alternating turns. The machine's drift cancels within each pair."""

    ratios: list[float] = field(default_factory=list)  # logarithms

    def play(
        self,
        holder: Callable[[], float],
        challenger: Callable[[], float],
        go_on: Callable[["Duel"], bool],
    ) -> "Duel":
        while len(self.ratios) < MIN_ROUNDS or (not self.settled and go_on(self)):
            if len(self.ratios) % 2:
                theirs, ours = holder(), challenger()
            else:
                ours, theirs = challenger(), holder()
            self.ratios.append(math.log(ours / theirs))
        return self

    @property
    def speedup(self) -> float:
        return math.exp(statistics.fmean(self.ratios))

    @property
    def noise(self) -> float:
        """The factor within which the true speed-up lies, about 19 times in 20."""
        rounds = len(self.ratios)
        student = 2.3 + 4 / (rounds - 1) ** 1.5  # widened, as every round is a look
        # Two turns can agree by chance, so a spread of 2% is always assumed.
        return math.exp(student * max(0.02, statistics.stdev(self.ratios)) / math.sqrt(rounds))

    @property
    def won(self) -> bool:
        return self.speedup >= max(MIN_GAIN, self.noise)

    @property
    def settled(self) -> bool:
        lost = self.speedup * self.noise < MIN_GAIN
        enough = len(self.ratios) >= (3 if self.speedup > 1.5 else 8)
        clear = enough and self.won and self.speedup > self.noise**1.3
        return lost or clear or len(self.ratios) >= MAX_ROUNDS
