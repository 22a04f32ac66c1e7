"""Changing the batch size of a run, wherever its project keeps it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any
from unittest import mock

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DistributedSampler, IterableDataset

from lit_optim import internals
from lit_optim.hardware.randomness import get_random_state, set_random_state
from lit_optim.patching import Patches
from lit_optim.trial.feeds import Feed, LoaderFeed, SampleFeed, is_plain, resized
from lit_optim.trial.snapshot import Snapshot

BATCH_SIZE_NAMES = ("batch_size", "train_batch_size")


class Setting:
    """The integer attributes and hyperparameters of these names, on the module and its data."""

    def __init__(self, trainer: Trainer, *names: str) -> None:
        self._places: list[tuple[Any, str]] = []
        owners = (trainer.datamodule, trainer.lightning_module)  # type: ignore[attr-defined]
        for owner, name in itertools.product(owners, names):
            if owner is not None:
                if isinstance(default := getattr(type(owner), name, None), int):
                    vars(owner).setdefault(name, default)
                # Not `getattr`: a property reads one of these, and may have no setter.
                for store in (vars(owner), owner.hparams, internals.initial_hparams(owner)):
                    if isinstance(store, MutableMapping) and isinstance(store.get(name), int):
                        self._places.append((store, name))

    def get(self) -> int | None:
        return next((store[name] for store, name in self._places), None)

    def set(self, value: int) -> None:
        for store, name in self._places:
            store[name] = value

    @contextlib.contextmanager
    def at(self, value: int) -> Iterator[None]:
        before = [store[name] for store, name in self._places]
        self.set(value)
        try:
            yield
        finally:
            for (store, name), earlier in zip(self._places, before, strict=True):
                store[name] = earlier


class Split:
    """The training or the validation loaders of a run."""

    def __init__(self, trainer: Trainer, name: str, setting: Setting) -> None:
        self.trainer = trainer
        self.name = name
        self.setting = setting
        self.source = internals.data_source(trainer, name)
        self.feeds: list[Feed] = []  # empty if the size cannot be changed
        self.configured = self._original = setting.get()
        self._unread: dict[int, Iterator[Any]] = {}

    @property
    def samples(self) -> float:
        """In the largest data set, on each rank."""
        most = max(feed.samples for feed in self.feeds)
        ranks = self.trainer.world_size if self._shared_out else 1
        return most if math.isinf(most) else math.ceil(most / ranks)

    def open(self, most: int) -> None:
        """Look at the data, to make batches of up to `most` samples."""
        device = self.trainer.strategy.root_device
        first_state = get_random_state(device)
        snapshot = Snapshot(self.source, parameters=False)
        self.loaders = self.source.dataloader()
        parts = self._parts(self.loaders)
        for index, loader in enumerate(parts):
            if is_plain(loader):
                self.configured = loader.batch_sampler.batch_size
                self.feeds.append(feed := SampleFeed(loader, most))
                if feed.unread is not None:
                    self._unread[index] = feed.unread
            elif self.source.is_module() and self.setting.get():
                other = LoaderFeed(loader, functools.partial(self._read, index))
                self.feeds += [other] * other.responds
        if len(self.feeds) < len(parts):
            self.feeds = []
        self.drops_last = any(is_plain(part) and part.batch_sampler.drop_last for part in parts)
        self._shared_out = not any(
            isinstance(getattr(part, "dataset", None), IterableDataset)
            or isinstance(getattr(part, "sampler", None), DistributedSampler)
            for part in parts
        )

        # A stream goes on from where it is, which loses nothing. One that draws random numbers
        # starts again instead, so that it draws them when it would have.
        if not self._unread or not _same_state(first_state, get_random_state(device)):
            self._unread = {}
            snapshot.restore()
        set_random_state(device, first_state)

    def use(self, size: int | None, patches: Patches) -> None:
        """From now on the Trainer gets loaders of this size, or of their own if it is None."""

        def sized(inner: Callable[[], Any]) -> Any:
            unread, self._unread = self._unread, {}
            with self.setting.at(size or self._original or 0):
                return self._resized(self.loaders if unread else inner(), size, unread)

        patches.wrap(self.source, "dataloader", sized)

    @contextlib.contextmanager
    def hook_resized(self, size: int | None) -> Iterator[None]:
        """`configure_optimizers` may call the loader hook itself, to count the steps."""
        with contextlib.ExitStack() as stack:
            if size and self.source.is_module():
                hook = getattr(self.source.instance, self.source.name)
                sized = functools.wraps(hook)(lambda: self._resized(hook(), size, {}))
                stack.enter_context(
                    mock.patch.object(self.source.instance, self.source.name, sized)
                )
            yield

    def _resized(self, loaders: Any, size: int | None, unread: dict[int, Any]) -> Any:
        changed = {
            id(part): resized(part, size or part.batch_sampler.batch_size, unread.get(index))
            for index, part in enumerate(self._parts(loaders))
            if is_plain(part)
        }
        return _map_loaders(lambda loader: changed.get(id(loader), loader), loaders)

    def _parts(self, loaders: Any) -> list[Any]:
        """Validation goes through its loaders in turn. Training reads its loaders as one."""
        combined = hasattr(loaders, "flattened")
        parts = loaders.flattened if combined else tree_leaves(loaders)
        if self.name == "train":
            return (
                parts
                if len(parts) == 1
                else [loaders if combined else CombinedLoader(loaders, "max_size_cycle")]
            )
        return [loaders] if combined and not internals.is_sequential(loaders) else parts

    def _read(self, index: int, size: int, count: int) -> list[Any]:
        device = self.trainer.strategy.root_device
        with Snapshot(self.source, device=device, parameters=False), self.setting.at(size):
            loader = self._parts(self.source.dataloader())[index]
            batches = list(itertools.islice(loader, count))
        return [batch[0] for batch in batches] if hasattr(loader, "flattened") else batches


def _map_loaders(function: Callable[[Any], Any], loaders: Any) -> Any:
    if not hasattr(loaders, "flattened"):
        return tree_map(function, loaders)
    loaders.flattened = [function(loader) for loader in loaders.flattened]
    return loaders


def _same_state(a: dict[str, Any], b: dict[str, Any]) -> bool:
    same_torch = all(map(torch.equal, a["torch"], b["torch"]))
    return same_torch and (a["python"], a["numpy"]) == (b["python"], b["numpy"])
