"""A process for trials, so that a crash, a hang or a lack of memory costs only one of them."""

import contextlib
import gc
import multiprocessing
import os
import sys
import time
import traceback
import types
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import cloudpickle
import psutil
import torch

from lit_optim.errors import InputError
from lit_optim.hardware import memory
from lit_optim.hardware.device import default_device
from lit_optim.tuning import trial_fit
from lit_optim.tuning.trial_fit import HOST, Request

PROJECT_FILE = "project.pickle"


class TrialFailed(Exception):
    """The first argument is one line on the cause. Any second is the traceback."""


class Runner:
    """Runs one trial at a time. Between commands it is frozen, with its loader's workers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._fitting = False
        self._frozen: list[psutil.Process] = []
        self._launch()

    def _launch(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(theirs, self.folder))
        # Otherwise the child would run the user's script again. The project comes by value.
        with mock.patch.dict(sys.modules, __main__=types.ModuleType("__main__")):
            self._process.start()
        theirs.close()
        self._ready = False

    def start(self, request: Request, timeout_sec: float, deadline: float) -> Any:
        """The time that a new process takes over its imports is limited by `deadline` alone."""
        if not self._ready:
            self._exchange(None, deadline - time.monotonic())
            self._ready = True
        self._fitting = True
        return self.ask("start", request, min(timeout_sec, deadline - time.monotonic()))

    def ask(self, command: str, argument: Any, timeout_sec: float) -> Any:
        return self._exchange((command, argument), timeout_sec)

    def stop(self) -> None:
        if self._fitting:
            with contextlib.suppress(TrialFailed):
                self.ask("stop", None, 20)
            self._fitting = False

    def restart(self) -> None:
        self.close()
        self._launch()

    def close(self) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.join()
        self._connection.close()
        self._fitting, self._frozen = False, []

    def _exchange(self, message: Any, timeout_sec: float) -> Any:
        try:
            with self._thawed():
                if message:
                    self._connection.send(message)
                end = time.monotonic() + timeout_sec
                # Loader workers keep the pipe open after their parent has died.
                while not self._connection.poll(0.2):
                    if not self._process.is_alive():
                        raise EOFError
                    if time.monotonic() > end:
                        raise TimeoutError
                reply = self._connection.recv()
        except TimeoutError:
            self.restart()
            raise TrialFailed(f"no answer in {timeout_sec:.0f} s") from None
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode
            self.restart()
            raise TrialFailed(f"its process died, with status {code}") from None
        if isinstance(reply, TrialFailed):
            self.restart()  # after a CUDA error, for one, the process is of no more use
            raise reply
        return reply

    @contextlib.contextmanager
    def _thawed(self) -> Iterator[None]:
        for process in self._frozen:
            with contextlib.suppress(psutil.Error):
                process.resume()
        yield
        # Workers that ran ahead during the other side's turn would flatter this side's.
        self._frozen = self._family()[1:]
        for process in self._frozen:
            with contextlib.suppress(psutil.Error):
                process.suspend()

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process.is_alive():
                process = psutil.Process(self._process.pid)
                return [process, *process.children(recursive=True)]
        return self._frozen


def _work(connection: Connection, folder: Path) -> None:
    log = os.open(folder / f"trials_{os.getpid()}.log", os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    multiprocessing.set_start_method(None, force=True)  # loaders start workers as they always do
    os.environ.pop("LIT_OPTIM", None)
    try:
        project = (folder / PROJECT_FILE).read_bytes()
        compiled = torch._dynamo.utils.counters
        connection.send(None)
        with (
            memory.failing_past(HOST, memory.free(HOST))
            if default_device() == HOST
            else contextlib.nullcontext()
        ):
            while True:
                _, request = connection.recv()
                trial_fit.fit(cloudpickle.loads(project)(), request, connection, folder)
                torch.compiler.reset()
                compiled.clear()
                gc.collect()
                memory.release(default_device())
                connection.send(None)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        if isinstance(error, InputError | OSError):
            connection.send(TrialFailed(str(error)))
        else:
            cause = "out of memory" if memory.is_out_of_memory(error) else cause
            connection.send(TrialFailed(cause, traceback.format_exc()))
    finally:
        for worker in multiprocessing.active_children():  # frozen, if the tuner has been killed
            worker.kill()
