"""Which batch sizes to try, and which to choose. Nothing here touches a model or a clock."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lit_optim.trial.steps import OUT_OF_MEMORY, Trial

NO_HEADROOM = "too little memory left"
TOLERANCE = 0.03  # a rate this close to the best is as good as the best
CONTENDER = 0.3  # one this close is timed again; the margin narrows with each round
RESOLUTION = 1 / 16  # of the search for the limit
EXTRA_ROUNDS, MAX_CONTENDERS = 4, 4


@dataclass
class Search:
    """Doubles the size until the rate levels off or memory ends, then looks closer.

    Args:
        run: Takes a size, and whether to time it carefully.
        allowed: The sizes that may be chosen, in ascending order.
        fastest: Look for the best rate, not for the largest size.
        limit_bytes: The most memory that a trial may need.
        headroom: The share by which to stay below a size at which memory really ran out.
        budget_sec: No trial starts that is expected to end later, once any size has run.
        known_good: Errors below this size are put down to the size, as BatchNorm's are.
    """

    run: Callable[[int, bool], Trial]
    allowed: Sequence[int]
    fastest: bool
    limit_bytes: float
    headroom: float
    budget_sec: float
    known_good: int = 0
    trials: dict[int, Trial] = field(default_factory=dict)
    spent_sec: float = 0.0
    out_of_time: bool = False

    def find(self, first: int = 2) -> int | None:
        """The chosen size, which has run. None if none did."""
        too_large = self._climb(self._at_most(first))
        if not self._fitting():
            return None
        highest = self._fitting()[-1].size
        if too_large and (not self.fastest or self._best(self._fitting()).size == highest):
            highest = self._approach(highest, too_large)
        candidates = [t for t in self._fitting() if t.size <= highest and t.size in self.allowed]
        candidates = candidates or self._fitting()[:1]
        if not self.fastest:
            return candidates[-1].size
        self._time_again(candidates)
        return self._best(candidates).size

    def fits(self, size: int, timed: bool = False) -> bool:
        if size not in self.trials:
            trial = self.trials[size] = self.run(size, timed)
            self.spent_sec += trial.took_sec
            if not trial.failure and trial.memory_bytes > self.limit_bytes:
                trial.failure = NO_HEADROOM
        return not self.trials[size].failure

    def _climb(self, size: int) -> int | None:
        """Returns the first size that is too large, if the climb gets that far."""
        while True:
            if self._expected_bytes(size) > self.limit_bytes:
                return size
            if not self._has_time(size):
                return None
            if not self.fits(size, self.fastest):
                if self._fitting():
                    return size
                if (
                    self.trials[size].failure in (OUT_OF_MEMORY, NO_HEADROOM)
                    or size >= self.known_good
                ):
                    return self._descend(size)
            rates = [trial.rate for trial in self._fitting()]
            level = len(rates) > 2 and max(rates[-2:]) < (1 + TOLERANCE) * max(rates[:-2])
            if size == self.allowed[-1] or (self.fastest and level):
                return None
            size = max(self._at_most(2 * size), self.allowed[bisect.bisect(self.allowed, size)])

    def _descend(self, size: int) -> int:
        while size > self.allowed[0] and not self.fits(self._at_most(size // 2), self.fastest):
            size = self._at_most(size // 2)
        return size

    def _approach(self, low: int, high: int) -> int:
        """The largest size that is safe, given that `low` fits and `high` does not."""
        while high - low > max(1, RESOLUTION * low):
            sizes = range(low + 1, high)
            room = bisect.bisect(sizes, self.limit_bytes, key=self._expected_bytes)
            if room < len(sizes):  # memory grows in a line: go straight to where it ends
                high, size = sizes[room], max(low, int(sizes[room] * (1 - RESOLUTION / 2)))
            else:
                size = (low + high) // 2
            if size == low or not self._has_time(size):
                break
            low, high = (size, high) if self.fits(size, self.fastest) else (low, size)
        if any(trial.failure == OUT_OF_MEMORY for trial in self.trials.values()):
            low = round(low * (1 - self.headroom))
        size = self._at_most(low)
        if self._has_time(size):
            self.fits(size, self.fastest)
        return size

    def _time_again(self, candidates: list[Trial]) -> None:
        """In turns, so that a slow moment of the machine does not decide."""
        for number in range(1, EXTRA_ROUNDS + 1):
            ranked = sorted(candidates, key=lambda trial: -trial.rate)[:MAX_CONTENDERS]
            close = [t for t in ranked if t.rate >= (1 - CONTENDER / number) * ranked[0].rate]
            if len(close) < 2 or self.spent_sec + sum(t.took_sec for t in close) > self.budget_sec:
                return
            for trial in close:
                again = self.run(trial.size, True)
                trial.rates += again.rates
                self.spent_sec += again.took_sec

    def _fitting(self) -> list[Trial]:
        return [trial for _, trial in sorted(self.trials.items()) if not trial.failure]

    def _best(self, trials: list[Trial]) -> Trial:
        best = max(trial.rate for trial in trials)
        return next(trial for trial in trials if trial.rate >= (1 - TOLERANCE) * best)

    def _at_most(self, size: int) -> int:
        return self.allowed[max(0, bisect.bisect(self.allowed, size) - 1)]

    def _expected_bytes(self, size: int) -> float:
        """On the line through the largest trial that fits and one of at most half its size."""
        fitting = self._fitting()
        smaller = [trial for trial in fitting if 2 * trial.size <= fitting[-1].size]
        if not smaller:
            return 0
        a, b = smaller[-1], fitting[-1]
        slope = max(0, b.memory_bytes - a.memory_bytes) / (b.size - a.size)
        return b.memory_bytes + slope * (size - b.size)

    def _has_time(self, size: int) -> bool:
        if size in self.trials or not (fitting := self._fitting()):
            return True
        expected = fitting[-1].took_sec * size / fitting[-1].size
        self.out_of_time |= self.spent_sec + expected > self.budget_sec
        return self.spent_sec + expected <= self.budget_sec
