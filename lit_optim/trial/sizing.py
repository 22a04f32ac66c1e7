"""Changing the batch size of a run, wherever its project keeps it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._pytree import tree_leaves, tree_map

from lit_optim import internals
from lit_optim.patching import Patches
from lit_optim.training.randomness import get_random_state, set_random_state
from lit_optim.trial.feeds import Feed, LoaderFeed, SampleFeed, is_plain, resized
from lit_optim.trial.snapshot import Snapshot


class BatchSizeSetting:
    """Every `batch_size` attribute and hyperparameter of the module and the DataModule."""

    def __init__(self, trainer: Trainer) -> None:
        self._places: list[Any] = []
        for owner in (trainer.datamodule, trainer.lightning_module):  # type: ignore[attr-defined]
            if owner is not None:
                # Not `getattr`: a property reads one of these, and may have no setter.
                stores = (vars(owner), owner.hparams, internals.initial_hparams(owner))
                self._places += [store for store in stores if _holds_size(store)]
                if isinstance(getattr(type(owner), "batch_size", None), int):
                    vars(owner).setdefault("batch_size", owner.batch_size)
                    self._places.append(vars(owner))

    def get(self) -> int | None:
        return self._places[0]["batch_size"] if self._places else None

    def set(self, size: int) -> None:
        for place in self._places:
            place["batch_size"] = size

    @contextlib.contextmanager
    def at(self, size: int) -> Iterator[None]:
        before = [place["batch_size"] for place in self._places]
        self.set(size)
        try:
            yield
        finally:
            for place, value in zip(self._places, before, strict=True):
                place["batch_size"] = value


class Split:
    """The training or the validation loaders of a run."""

    def __init__(self, trainer: Trainer, name: str, setting: BatchSizeSetting) -> None:
        self.trainer = trainer
        self.name = name
        self.setting = setting
        self.source = internals.data_source(trainer, name)
        self.feeds: list[Feed] = []  # empty if the size cannot be changed
        self.configured = setting.get()
        self._unread: dict[int, Iterator[Any]] = {}

    @property
    def samples(self) -> float:
        """In the largest data set, on each rank."""
        most = max(feed.samples for feed in self.feeds)
        return most if math.isinf(most) or not self._shared else most // self.trainer.world_size

    def open(self, most: int) -> None:
        """Look at the data, to make batches of up to `most` samples."""
        device = self.trainer.strategy.root_device
        first_state = get_random_state(device)
        snapshot = Snapshot(self.source, parameters=False)
        self.loaders = self.source.dataloader()
        state = get_random_state(device)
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
        self._shared = (
            not self._unread
            and "Distributed"
            not in type(getattr(next(iter(parts), None), "sampler", None)).__name__
        )

        # A stream goes on from where it is, which loses nothing. One that draws random numbers
        # starts again instead, so that it draws them when it would have.
        if not self._unread or not _same_state(state, get_random_state(device)):
            self._unread = {}
            snapshot.restore()
        set_random_state(device, first_state)

    def use(self, size: int | None, patches: Patches) -> None:
        """From now on the Trainer gets loaders of this size, or of their own if it is None."""

        def sized(inner: Callable[[], Any]) -> Any:
            with self.setting.at(size) if size else contextlib.nullcontext():
                loaders = inner()
            parts, unread, self._unread = self._parts(loaders), self._unread, {}
            changed = {
                id(part): resized(part, size or part.batch_sampler.batch_size, unread.get(index))
                for index, part in enumerate(parts)
                if is_plain(part)
            }
            return _map_loaders(lambda loader: changed.get(id(loader), loader), loaders)

        patches.wrap(self.source, "dataloader", sized)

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


def _holds_size(store: Any) -> bool:
    return isinstance(store, MutableMapping) and isinstance(store.get("batch_size"), int)


def _map_loaders(function: Callable[[Any], Any], loaders: Any) -> Any:
    if not hasattr(loaders, "flattened"):
        return tree_map(function, loaders)
    loaders.flattened = [function(loader) for loader in loaders.flattened]
    return loaders


def _same_state(a: dict[str, Any], b: dict[str, Any]) -> bool:
    same_torch = all(map(torch.equal, a["torch"], b["torch"]))
    return same_torch and (a["python"], a["numpy"]) == (b["python"], b["numpy"])
