"""Training loops that take turns, each in its own process, so that all meet the same machine."""

import contextlib
import multiprocessing
import os
import sys
import tempfile

from lightning.pytorch import Callback

from benchmarks.common import DEVICE, quiet
from lit_optim.hardware.device import clock

WARM_STEPS = 3


class Turn:
    """A loop calls this after each optimizer step, with the work that it has done."""

    current = None

    def __init__(self, connection, seconds):
        self.connection, self.seconds = connection, seconds
        self.steps, self.work, self.start = 0, 0, clock(DEVICE)

    def __call__(self, work):
        self.steps, self.work = self.steps + 1, self.work + work
        seconds = clock(DEVICE) - self.start
        if self.steps == WARM_STEPS or (self.steps > WARM_STEPS and seconds >= self.seconds):
            self.connection.send(seconds if self.steps == WARM_STEPS else self.work / seconds)
            if not self.connection.recv():
                os._exit(0)
            self.work, self.start = 0, clock(DEVICE)


class SupervisedTokens(Callback):
    work = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.work += batch.supervised
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            Turn.current(self.work)
            self.work = 0


def _serve(loop, connection, seconds, folder):
    os.chdir(folder)
    quiet()
    Turn.current = Turn(connection, seconds)
    with contextlib.redirect_stdout(sys.stderr):
        loop()


def take_turns(loops, rounds, seconds):
    """For each named loop: its seconds to the end of the warm-up, and its rate in each round."""
    spawn, pipes, startups = multiprocessing.get_context("spawn"), {}, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # logs may grow
        for name, loop in loops.items():
            pipes[name], theirs = spawn.Pipe()
            spawn.Process(target=_serve, args=(loop, theirs, seconds, folder)).start()
            theirs.close()
            startups[name] = pipes[name].recv()
        rates = {name: [] for name in loops}
        for name in [*loops] * rounds:
            pipes[name].send(True)
            rates[name].append(pipes[name].recv())
        for pipe in pipes.values():
            pipe.send(False)
    return startups, rates
