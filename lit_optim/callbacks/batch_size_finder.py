"""The fastest batch size, or the largest, found with real steps before the run is set up."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer

from lit_optim import namespaces
from lit_optim.callbacks.base import Callback, log_metrics, say
from lit_optim.callbacks.batch_size_report import draw_trials, trial_table, update_saved_config
from lit_optim.errors import InputError, require, require_positive
from lit_optim.patching import Patches
from lit_optim.training.ranks import gather
from lit_optim.trial import cache, limits
from lit_optim.trial.search import Search
from lit_optim.trial.sizing import BATCH_SIZE_NAMES, Setting, Split
from lit_optim.trial.steps import Rehearsal, Trial, rehearsal

TRAINING_SHARE = 0.8  # of the time budget; validation gets what is left


class BatchSizeFinder(Callback):
    """Sets the batch sizes of training and validation, and leaves no other trace.

    Logs `batch_size/train`, `val` and `accumulation`. After the search, `sizes` holds the same
    three, and `trials` what was tried for each split.

    Args:
        objective: `throughput` takes the smallest size within 3% of the best rate. `largest` takes
            the largest that fits.
        max_batch_size: The largest size to try, on each device.
        effective_batch_size: Hold batch size x accumulation x ranks at this. By default a run that
            accumulates keeps its product, and any other run's changes with its batch size.
        headroom: The share of the free memory to leave unused.
        budget_sec: The time for the search.
        cache: Start from the result of an earlier search, after one step to see that it fits.
        sizes: Use these `train` and `val` sizes without a search. A run's saved config has them.
    """

    def __init__(
        self,
        objective: Literal["throughput", "largest"] = "throughput",
        max_batch_size: int = 8192,
        effective_batch_size: int | None = None,
        headroom: float = 0.15,
        budget_sec: float = 120.0,
        cache: bool = True,
        sizes: dict[str, int] | None = None,
    ) -> None:
        require(
            objective in ("throughput", "largest"),
            f"BatchSizeFinder: objective must be throughput or largest, not {objective!r}.",
        )
        require(0 <= headroom < 1, f"BatchSizeFinder: headroom must be in [0, 1), not {headroom}.")
        require(
            sizes is None or {"train"} <= sizes.keys() <= {"train", "val"},
            f"BatchSizeFinder: sizes takes `train` and optionally `val`, not {sizes}.",
        )
        require_positive(max_batch_size=max_batch_size, budget_sec=budget_sec, **sizes or {})
        require_positive(effective_batch_size=effective_batch_size)
        self.objective = objective
        self.max_batch_size = max_batch_size
        self.effective_batch_size = effective_batch_size
        self.headroom = headroom
        self.budget_sec = budget_sec
        self.cache = cache
        self.fixed_sizes = sizes
        self.sizes: dict[str, int] = {}
        self.trials: dict[str, list[Trial]] = {}
        self._held: int | None = None  # the effective batch size, if it is held
        self._patches = Patches()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if not trainer.global_step:  # otherwise this Trainer goes on with the same run
            self.sizes, self.trials, self._held = {}, {}, None
        if self.effective_batch_size:
            require(
                pl_module.automatic_optimization
                and not any(hasattr(c, "get_accumulate_grad_batches") for c in trainer.callbacks),  # type: ignore[attr-defined]
                "BatchSizeFinder: effective_batch_size sets the Trainer's accumulation, so it "
                "cannot go with manual optimization or a GradientAccumulationScheduler.",
            )
        # No hook comes after the model is built and restored, and before its schedules are made.
        self._patches.wrap(trainer.strategy, "setup", self._before_strategy_setup)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.sizes:
            log_metrics(trainer, {f"batch_size/{key}": size for key, size in self.sizes.items()})

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "val" in self.sizes and trainer.state.fn == "fit":
            self._setting.set(self.sizes["val"])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "val" in self.sizes and trainer.state.fn == "fit":
            self._setting.set(self.sizes["train"])

    def on_fit_end(self, *_: Any) -> None:
        self._patches.undo()

    def on_exception(self, *_: Any) -> None:
        self._patches.undo()

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": self.sizes, "held": self._held}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sizes, self._held = dict(state_dict["sizes"]), state_dict["held"]

    def _before_strategy_setup(self, inner: Callable[[Trainer], None], trainer: Trainer) -> None:
        require(
            trainer.train_dataloader is None,
            "BatchSizeFinder: `setup` asked for `estimated_stepping_batches`, which depends on the "
            "batch size that is still to be found. Ask in `configure_optimizers` instead.",
        )
        self._setting = Setting(trainer, *BATCH_SIZE_NAMES)
        splits = [Split(trainer, "train", self._setting)]
        if trainer.enable_validation:
            splits.append(Split(trainer, "val", self._setting))
        if self.sizes:
            say(trainer, f"BatchSizeFinder: going on at batch size {self.sizes['train']}.")
        elif self.fixed_sizes:
            self.sizes, self._held = dict(self.fixed_sizes), self.effective_batch_size
        elif trainer.ckpt_path:
            say(trainer, "BatchSizeFinder: the resumed run had no search, so its size stays.")
        else:
            self._search(trainer, splits)
        if self.sizes:
            self._apply(trainer)
        for split in splits:
            split.use(self.sizes.get(split.name), self._patches)
        with splits[0].hook_resized(self.sizes.get("train")):
            inner(trainer)

    def _apply(self, trainer: Trainer) -> None:
        if self._held:  # the number of ranks may differ from the checkpoint's
            self.sizes["train"] = limits.divisors(trainer, self._held, self.sizes["train"])[-1]
            accumulation = self._held // (self.sizes["train"] * trainer.world_size)
            for name in ("val_check_interval", "limit_train_batches"):  # they count batches
                if isinstance(batches := getattr(trainer, name), int) and batches:
                    scaled = batches * accumulation // trainer.accumulate_grad_batches
                    setattr(trainer, name, max(1, scaled))
            trainer.accumulate_grad_batches = accumulation
            keep_in_epoch = functools.partial(_keep_validation_in_the_epoch, trainer)
            self._patches.wrap(trainer.strategy, "process_dataloader", keep_in_epoch)
        self.sizes["accumulation"] = trainer.accumulate_grad_batches
        self._setting.set(self.sizes["train"])
        update_saved_config(trainer, self.sizes, self._held)

    def _search(self, trainer: Trainer, splits: list[Split]) -> None:
        kinds = namespaces.kinds(trainer.strategy)
        require(
            bool(kinds & {"SingleDeviceStrategy", "DDPStrategy"})
            and "DeepSpeedStrategy" not in kinds,
            f"BatchSizeFinder needs one device or DDP, not {type(trainer.strategy).__name__}.",
        )
        for split in splits:
            split.open(self.max_batch_size)
        train, *others = splits
        fetches = (
            "dataloader_iter"
            in inspect.signature(trainer.lightning_module.training_step).parameters
        )
        if fetches or not all(gather(trainer, bool(train.feeds))):
            problem = (
                "BatchSizeFinder cannot change the batch size. Train on one DataLoader, or build "
                "the loaders from a `batch_size` attribute."
            )
            require(not self.effective_batch_size, problem)
            say(trainer, f"{problem} The run goes on as it is.")
            return
        assert train.configured is not None
        before = train.configured * trainer.accumulate_grad_batches * trainer.world_size
        self._held = self.effective_batch_size
        if not self._held and trainer.accumulate_grad_batches > 1:
            self._held = before

        per_rank = self._held and self._held // trainer.world_size
        with rehearsal(trainer, splits, per_rank) as steps:
            spent = self._search_split(steps, train, TRAINING_SHARE * self.budget_sec)
            for val in others:
                if all(gather(trainer, bool(val.feeds))):
                    with steps.validating():
                        self._search_split(steps, val, self.budget_sec - spent)
        draw_trials(trainer, self.trials)
        after = self._held or self.sizes["train"] * trainer.world_size
        if self._held:
            steps_per_update = after // (self.sizes["train"] * trainer.world_size)
            say(trainer, f"Accumulating {steps_per_update} holds the effective batch at {after}.")
        elif after != before:
            say(
                trainer,
                f"The effective batch changed from {before} to {after}, and the learning rate did "
                f"not. To keep it, pass effective_batch_size={before}.",
            )

    def _search_split(self, steps: Rehearsal, split: Split, budget_sec: float) -> float:
        trainer = steps.trainer
        mine = limits.allowed_sizes(trainer, split, self.max_batch_size, self._held)
        allowed = sorted(set(mine).intersection(*gather(trainer, mine)))
        search = Search(
            run=functools.partial(steps.run, split),
            allowed=allowed,
            fastest=self.objective == "throughput",
            limit_bytes=steps.limit_bytes(self.headroom),
            headroom=self.headroom,
            budget_sec=budget_sec,
            known_good=min(gather(trainer, split.configured or 0)),
        )
        options = (self.objective, allowed[-1], self._held, self.headroom)
        file = cache.cache_file(trainer, split, steps.free_bytes, *options)
        size = trainer.strategy.broadcast(cache.read(file)) if self.cache else None
        cached = size is not None and size in allowed and search.fits(size)
        if not cached:
            size = search.find(self.sizes.get("train", 2))
        self.trials[split.name] = trials = [trial for _, trial in sorted(search.trials.items())]
        if size is None:
            advice = "Try mixed precision, activation checkpointing, or shorter samples."
            raise InputError(
                f"BatchSizeFinder: no {split.name} batch size works. At {trials[0].size}: "
                f"{trials[0].failure}. {'' if steps.error else advice}".rstrip()
            ) from steps.error
        if self.cache and trainer.is_global_zero and not search.out_of_time:
            cache.write(file, size)
        self.sizes[split.name] = size
        note = "cached" if cached else "out of time: raise budget_sec" if search.out_of_time else ""
        say(trainer, trial_table(split.name, trials, size, search.spent_sec, note))
        return search.spent_sec


def _keep_validation_in_the_epoch(
    trainer: Trainer, inner: Callable[[Any], Any], loader: Any
) -> Any:
    """A scaled `val_check_interval` can come out just longer than the epoch."""
    interval, batches = trainer.val_check_interval, sized_len(loader)
    if trainer.training and trainer.check_val_every_n_epoch and isinstance(interval, int):
        trainer.val_check_interval = min(interval, batches or interval)
    return inner(loader)
