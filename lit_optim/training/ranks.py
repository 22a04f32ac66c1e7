"""Agreeing with the other ranks, working without them, and telling them to stop."""

import contextlib
import functools
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

COLLECTIVES = (
    "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all",
    "all_to_all_single", "barrier", "broadcast", "broadcast_object_list", "gather", "reduce",
    "reduce_scatter", "reduce_scatter_tensor", "scatter", "_broadcast_coalesced",
)  # fmt: skip
# For `self.log` of a value that has been reduced already. Without them, Lightning warns.
EQUAL_ON_ALL_RANKS: dict[str, Any] = {"sync_dist": True, "reduce_fx": "max"}
POLL_SEC, GRACE_SEC = 0.25, 10.0


def gather(trainer: Trainer, value: Any) -> list[Any]:
    """Every rank's `value`, in rank order. Every rank must call this."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def without_collectives(trainer: Trainer, instead: Callable[..., Any]) -> Iterator[None]:
    """Each collective becomes `instead(name, ...)`."""
    with contextlib.ExitStack() as stack:
        for name in COLLECTIVES if trainer.world_size > 1 else ():
            replacement = functools.partial(instead, name)
            stack.enter_context(mock.patch.object(dist, name, replacement))
        yield


def alone(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Collectives return at once, and a gather sees this rank's value on every rank."""

    @torch.no_grad()
    def echo(name: str, *args: Any, **kwargs: Any) -> Any:
        if not name.startswith("all_gather"):
            return SimpleNamespace(wait=lambda: True) if kwargs.get("async_op") else None
        outputs, value, *_ = (*args, *kwargs.values())
        if name == "all_gather":
            for output in outputs:
                output.copy_(value)
        elif name == "all_gather_into_tensor":
            outputs.view(trainer.world_size, -1).copy_(value.reshape(1, -1))
        elif name == "all_gather_object":
            outputs[:] = [value] * len(outputs)
        return None

    return without_collectives(trainer, echo)


class StopSignal:
    """Lets one rank stop the others, even while they wait for it inside a collective.

    A thread on each rank watches the process group's store. Once a message is there, the rank has
    `GRACE_SEC` to fail by itself and call `close`. Otherwise its process ends.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.message: str | None = None
        self._others = trainer.world_size - 1
        self._closed = threading.Event()
        if self._others:
            prefix = trainer.strategy.broadcast(uuid.uuid4().hex)
            assert dist.group.WORLD is not None
            self._store = dist.PrefixStore(prefix, dist.group.WORLD.get_group_store())
            self._thread = threading.Thread(target=self._watch, name="StopSignal", daemon=True)
            self._thread.start()

    def send(self, message: str) -> None:
        if self._others:
            with contextlib.suppress(dist.DistError):  # rank zero has gone, and its store with it
                self._store.set("stop", message)
                deadline = time.monotonic() + 8 * POLL_SEC
                while self._store.add("heard", 0) < self._others and time.monotonic() < deadline:
                    time.sleep(POLL_SEC / 4)

    def close(self) -> None:
        self._closed.set()
        if self._others:
            self._thread.join()

    def _watch(self) -> None:
        with contextlib.suppress(dist.DistError):
            while not self._store.check(["stop"]):
                if self._closed.wait(POLL_SEC):
                    return
            self.message = self._store.get("stop").decode()
            print(self.message, file=sys.stderr, flush=True)
            self._store.add("heard", 1)
        if self.message and not self._closed.wait(GRACE_SEC):
            os._exit(1)
