"""The tuner's search: one lever at a time, each against the best settings so far."""

import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle
from tqdm import tqdm

from lit_optim.errors import InputError, require, require_positive
from lit_optim.hardware.memory import GIB
from lit_optim.tuning.duel import Duel
from lit_optim.tuning.levers import LEVERS, OTHER_BATCH, Lever
from lit_optim.tuning.probe import Deviation
from lit_optim.tuning.project import Project, Settings
from lit_optim.tuning.report import Report, Row
from lit_optim.tuning.runner import PROJECT_FILE, Runner, TrialFailed
from lit_optim.tuning.trial_fit import Request, Slice, Warmed

TURN_SEC = 0.12
DUEL_SHARE = 0.06  # of the budget, after which an unsettled duel ends
PROMISING, PROMISING_SHARE = 1.07, 0.25  # such a duel may take this share of the time left
FINAL_SEC = 5.0
MIN_SHARE = 0.04  # of a step, below which a lever's phases are not worth a trial
RETRY_GAIN = 1.3  # a lever that did not help is tried again once the step has changed this much
MIN_COMPILED_RUN_SEC = 30
PATIENCE_SEC = 15
LOSS_TOLERANCE, PARTS_TOLERANCE = 0.2, 0.1  # as shares of the gradient's tolerance


@dataclass
class Options:
    budget_sec: float = 300.0
    tolerance: float = 0.15
    change_batch: bool = False
    levers: list[str] | None = None

    def __post_init__(self) -> None:
        require_positive(budget_sec=self.budget_sec, tolerance=self.tolerance)
        names = [lever.name for lever in (*LEVERS, OTHER_BATCH)]
        for name in self.levers or []:
            require(name in names, f"There is no lever {name!r}. They are: {', '.join(names)}.")


@dataclass
class Side:
    """A trial that is warm, and waits for its turns."""

    runner: Runner
    settings: Settings
    warmed: Warmed
    slices: list[Slice] = field(default_factory=list)
    parked: bool = False  # it has had to free its memory, so its earlier turns stand in

    def turn(self, seconds: float = TURN_SEC) -> float:
        if self.parked:
            self.slices.append(self.slices.pop(0))
        else:
            patience = PATIENCE_SEC + 10 * (seconds + self.step_sec) + 2 * self.warmed.startup_sec
            self.slices.append(self.runner.ask("run", seconds, patience))
        return self.slices[-1].samples / self.slices[-1].seconds

    @property
    def step_sec(self) -> float:
        return sum(self.warmed.times.values())

    @property
    def rate(self) -> float:
        return sum(s.samples for s in self.slices) / sum(s.seconds for s in self.slices)

    @property
    def startup_sec(self) -> float:
        return self.warmed.startup_sec + sum(s.compile_sec for s in self.slices)


def search(build: Callable[[], Project], options: Options) -> Report:
    """`build` is pickled, and called afresh in each trial's process."""
    with runners_for(build) as runners:
        layout = "{desc:34} {bar} {n:.0f} of {total:.0f} s"
        with tqdm(total=options.budget_sec, bar_format=layout, leave=False) as bar:
            return Search(options, runners, bar).run()


@contextlib.contextmanager
def runners_for(build: Callable[[], Project]) -> Iterator[list[Runner]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lit_optim_")))
        try:
            (folder / PROJECT_FILE).write_bytes(cloudpickle.dumps(build))
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"Trials run in another process, and the project cannot be sent there: {error}. "
                "Open streams and files in `setup` or in the loader hooks."
            ) from error
        yield [stack.enter_context(contextlib.closing(Runner(folder))) for _ in range(2)]


class Search:
    def __init__(self, options: Options, runners: list[Runner], bar: tqdm) -> None:
        self.options = options
        self.runners = runners
        self.bar = bar
        self.deadline = time.monotonic() + options.budget_sec
        self.rows: list[Row] = []
        self.cumulative = 1.0

        self._show("baseline")
        try:
            warmed = runners[0].start(Request({}, "reference"), math.inf, self.deadline)
            self.start_sec = options.budget_sec - self._left_sec()
            self.best = self.baseline = Side(runners[0], {}, warmed)
            self.best.turn()
        except TrialFailed as failure:
            cause, *details = failure.args
            advice = ". Raise the time budget." if cause.startswith("no answer") else ""
            advice += "\nTrials run without validation and your own callbacks." * bool(details)
            raise InputError(
                "\n".join([*details, f"The run fails before any tuning: {cause}{advice}"])
            ) from None
        self.facts = facts = warmed.facts
        facts.planned_samples = min(facts.planned_samples, facts.max_time_sec * self.best.rate)

    def run(self) -> Report:
        waiting = [lever for lever in (*LEVERS, OTHER_BATCH) if self._wanted(lever)]
        missed: dict[Lever, float] = {}  # with the speed-up so far when they were tried
        retried: set[Lever] = set()
        while self._left_sec() > self._reserve_sec():
            times = self.best.warmed.times
            again = [
                lever for lever, then in missed.items() if self.cumulative >= RETRY_GAIN * then
            ]
            ready = [
                lever
                for lever in (*waiting, *(lever for lever in again if lever not in retried))
                if lever.share(times) >= MIN_SHARE and self._applies(lever)
            ]
            if not ready:
                break
            lever = min(
                ready,
                key=lambda it: (max(it.turn, 3 * (it in missed)), -it.saving * it.share(times)),
            )
            if lever in missed:
                retried.add(lever)
            else:
                waiting.remove(lever)
            if self._pull(lever) and lever.turn == 1:
                missed[lever] = self.cumulative
        for lever in filter(self._applies, waiting):
            share = lever.share(self.best.warmed.times)
            reason = (
                f"it could save {share:.0%} of a step at most"
                if share < MIN_SHARE
                else "out of time"
            )
            self.rows.append(Row(lever.name, f"not tried: {reason}"))
        return self._conclude()

    def _wanted(self, lever: Lever) -> bool:
        if lever is OTHER_BATCH and not self.options.change_batch:
            return False
        return self.options.levers is None or lever.name in self.options.levers

    def _applies(self, lever: Lever) -> bool:
        return next(lever.options(self.facts, self.best.settings), None) is not None

    def _pull(self, lever: Lever) -> bool:
        """Returns whether all of its options were sound and too slow."""
        rows = []
        for label, change in list(lever.options(self.facts, self.best.settings)):
            if self._left_sec() <= self._reserve_sec():
                break
            self._show(label)
            rows.append(row := self._challenge(lever, Row(label, change=change)))
            self.rows.append(row)
            if lever.until == ("kept" if row.kept else "not kept"):
                break
        return all(row.speedup is not None and not row.kept for row in rows)

    def _challenge(self, lever: Lever, row: Row) -> Row:
        planned = self.facts.planned_samples
        if "compile" in row.change and planned / self.best.rate < MIN_COMPILED_RUN_SEC:
            return row.ending("not tried: the run is too short to repay it")
        check = "parts" if lever.check and "batch_size" in row.change else lever.check
        settings = self.best.settings | row.change
        runner = self._spare_runner()
        try:
            side = self._start(runner, settings, None if check == "compiled" else check)
            row.memory_gib = side.warmed.memory_bytes / GIB
            if fault := self._fault(row, side.warmed.deviation, check):
                return row.ending(fault)
            duel = self._duel(self.best, side)
            row.speedup, row.noise = duel.speedup, duel.noise
            row.startup_sec, row.cumulative = side.startup_sec, self.cumulative * duel.speedup
            if not duel.won:
                return row.ending(
                    "slower"
                    if duel.speedup * min(duel.noise, 1.15) < 1
                    else "no gain beyond the noise"
                )
            saved = planned / self.best.rate * (1 - 1 / duel.speedup)
            if (cost := side.startup_sec - self.best.startup_sec) > saved:
                return row.ending(f"starts {cost:.1f} s later, and saves {saved:.1f} s")
            if check == "compiled":
                for same_random_numbers in (False, True):
                    deviation = runner.ask("check", same_random_numbers, self._left_sec())
                    if not (fault := self._fault(row, deviation, check)):
                        break
                if fault:
                    return row.ending(fault)
            runner, self.best, self.cumulative = self.best.runner, side, row.cumulative
            return row.ending("kept")
        except TrialFailed as failure:
            late = self._left_sec() <= 0
            return row.ending("out of time" if late else f"failed: {failure.args[0]}")
        finally:
            runner.stop()
            if "keep_freed_memory" in row.change and not row.kept:  # a process cannot undo it
                runner.restart()

    def _spare_runner(self) -> Runner:
        if not self.best.parked and 3 * self.best.warmed.memory_bytes > self.facts.memory_bytes:
            while len(self.best.slices) < 3:
                self.best.turn()
            self.best.runner.stop()
            self.best.parked = True
        return next(runner for runner in self.runners if runner is not self.best.runner)

    def _start(self, runner: Runner, settings: Settings, check: str | None) -> Side:
        patience = math.inf if "compile" in settings else PATIENCE_SEC + 3 * self.start_sec
        request = Request(settings, check, self.facts)
        return Side(runner, settings, runner.start(request, patience, self.deadline))

    def _duel(self, holder: Side, challenger: Side) -> Duel:
        def holders_turn() -> float:
            try:
                return holder.turn()
            except TrialFailed:  # not the challenger's fault
                holder.parked = True
                return holder.turn()

        def go_on(duel: Duel) -> bool:
            allowed = min(left, DUEL_SHARE * self.options.budget_sec)
            if duel.speedup > PROMISING:
                allowed = max(allowed, PROMISING_SHARE * left)
            return left - self._left_sec() < allowed

        left = self._left_sec()
        return Duel().play(holders_turn, challenger.turn, go_on)

    def _fault(self, row: Row, deviation: Deviation | None, check: str | None) -> str | None:
        if deviation is None:
            return None
        row.loss_error, row.gradient_error = deviation.loss, deviation.gradient
        limit = self.options.tolerance * (PARTS_TOLERANCE if check == "parts" else 1)
        if deviation.gradient <= limit and deviation.loss <= LOSS_TOLERANCE * limit:
            return None
        return f"rejected: {deviation}; the limits are {LOSS_TOLERANCE * limit:.1%} and {limit:.1%}"

    def _measure_again(self, best: Side) -> None:
        """Winning a duel takes some luck, so the result meets a fresh baseline in long turns."""
        runner = self._spare_runner()
        if "keep_freed_memory" in best.settings:
            runner.restart()
        baseline, earlier = self._start(runner, {}, None), len(best.slices)
        end = min(self.deadline, time.monotonic() + 2 * FINAL_SEC)
        ratios: list[float] = []
        while not ratios or time.monotonic() < end - best.step_sec - baseline.step_sec:
            ratios.append(best.turn(1.0) / baseline.turn(1.0))
        if len(ratios) >= 3:
            self.cumulative = statistics.geometric_mean(ratios)
            best.slices = best.slices[earlier:]

    def _conclude(self) -> Report:
        best, baseline = self.best, self.baseline
        startup_sec = best.startup_sec
        if best is not baseline and not best.parked and self._left_sec() > 0:
            self._show("measuring the result")
            with contextlib.suppress(TrialFailed):
                self._measure_again(best)
        if self.cumulative <= 1:
            best, self.cumulative, startup_sec = baseline, 1.0, baseline.startup_sec
        first = Row("baseline", "", {}, best.rate / self.cumulative, cumulative=1.0)
        first.memory_gib, first.startup_sec = (
            baseline.warmed.memory_bytes / GIB,
            baseline.startup_sec,
        )
        for row in self.rows:  # the machine's speed drifts, so rates are put on one scale
            row.samples_per_sec = row.cumulative and row.cumulative * best.rate / self.cumulative
        return Report(
            facts=self.facts,
            times=baseline.warmed.times,
            rows=[first, *self.rows],
            settings=best.settings,
            samples_per_sec=best.rate,
            speedup=self.cumulative,
            startup_sec=startup_sec,
            seconds=self.options.budget_sec - self._left_sec(),
        )

    def _left_sec(self) -> float:
        return self.deadline - time.monotonic()

    def _reserve_sec(self) -> float:
        """What one more trial needs at the least."""
        return 1 + 6 * max(TURN_SEC, self.best.step_sec)

    def _show(self, label: str) -> None:
        self.bar.n = min(self.options.budget_sec, self.options.budget_sec - self._left_sec())
        self.bar.set_description_str(label[:34])
