"""Running a model for one more token: as it is, or compiled and on a GPU replayed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lit_optim.errors import require
from lit_optim.generation.cache import KVCache
from lit_optim.generation.drivers import Driver, Uncached
from lit_optim.generation.prompts import Prompts
from lit_optim.generation.sampling import Sampling
from lit_optim.hardware import graphs
from lit_optim.hardware.device import is_cpu

Step = Callable[[Tensor, KVCache], Tensor]
COMPILED_WINDOW, REPLAYED_WINDOW = 16, 256  # keys; the first is a step, the second a minimum
PREFILL_TOKENS = 1024  # at a time on a CPU, so that activations stay in its cache
CPU_PASS_TOKENS, GPU_PASS_TOKENS = 128, 8192  # a pass costs no more than so many further tokens
SMALLEST_COMMON_SHARE = 1 / 8  # of the prompts; the rest then needs a mask, which is slower
STEPS_TO_REPAY_RECORDING = 6
STEPS_BETWEEN_READS = 8  # on a GPU, where a read makes the host wait
FREE_ROWS = 32  # a replayed step takes no longer with this many rows than with one


class Stepper:
    """Owns the cache, and knows what a change of shape costs."""

    def __init__(
        self, driver: Driver, prompts: Prompts, steps: int, use_cache: bool, compile: bool
    ) -> None:
        device, use_cache = prompts.tokens.device, use_cache and driver.caches
        require(
            not compile or (use_cache and driver.compilable),
            "compile needs a model that uses the cache, and can read it at a fixed size.",
        )
        self.compiles = compile
        self.replays = (
            compile
            and driver.replayable
            and graphs.can_record(device)
            and steps > STEPS_TO_REPAY_RECORDING
        )
        self.read_every = 1 if is_cpu(device) else STEPS_BETWEEN_READS
        self.cache = KVCache(prompts, steps, driver.limit, compile)
        self._next_logits = driver.next_logits if use_cache else Uncached(driver, prompts)
        self._shape: tuple[int, int | None] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._driver, self._in_pieces = driver, use_cache and is_cpu(device)
        self._shares_prefixes = use_cache and driver.shares_prefixes

    def prefill(self, prompts: Prompts, copies: int = 1) -> Tensor:
        """Each prompt is read once, and then becomes `copies` rows."""
        logits = self._prefill(prompts)
        if copies == 1:
            return logits
        self.cache.repeat(copies)
        return logits.repeat_interleave(copies, 0)

    def choose(self, sampling: Sampling, logits: Tensor, draws: Tensor | None) -> Tensor:
        return sampling.choose(logits, draws)

    def feed(self, tokens: Tensor) -> Tensor:
        """An uncompiled step over `(rows, count)` tokens."""
        self.cache.advance(tokens.shape[1])
        return _step(self._next_logits, tokens, self.cache)

    def _prefill(self, prompts: Prompts) -> Tensor:
        count, length = prompts.tokens.shape[:2]
        common = self._read_common_start(prompts)
        size = max(1, PREFILL_TOKENS // (length - (common.length if common else 0)))
        if count <= size or not self._in_pieces:
            return self._fill(self.cache, prompts, common)
        self.cache.advance(length)
        logits = []
        for rows in (slice(start, start + size) for start in range(0, count, size)):
            piece = prompts.pick(rows)
            cache = KVCache(piece, 0, self._driver.limit, False)
            logits.append(self._fill(cache, piece, common))
            self.cache.absorb(cache, rows)
        self._driver.begin(self.cache)
        return torch.cat(logits)

    def __call__(self, tokens: Tensor) -> Tensor:
        """`(rows,)` to logits `(rows, vocabulary)`, which the next call may overwrite."""
        cache, window = self.cache, self._window()
        cache.advance(1, window)
        warm, self._shape = self._shape == (len(tokens), window), (len(tokens), window)
        if not warm:
            self._graph, self._tokens = None, tokens.new_empty(len(tokens), 1)
        self._tokens.copy_(tokens[:, None])
        left = cache.capacity - cache.length
        if self.replays and warm and not self._graph and left >= STEPS_TO_REPAY_RECORDING:
            try:
                self._graph, self._logits = graphs.record(self._run, tokens.device)
            except graphs.RecordingFailed:
                self.replays = False
        if not self._graph:
            return self._run()
        self._graph.replay()
        return self._logits

    def shrink(self, live: Tensor, count: int) -> Tensor | None:
        """Drop finished rows if that pays. Returns the new order."""
        if self.compiles and count == 1:  # one row would need a graph of its own
            live, count = live.index_fill(0, live.byte().argmin(), True), 2
        pays = len(live) > max(FREE_ROWS, 2 * count) if self.replays else len(live) > count
        return self.cache.keep(live) if pays else None

    def _read_common_start(self, prompts: Prompts) -> KVCache | None:
        """A system prompt or few-shot examples are read once, if that repays another pass."""
        count, length = prompts.tokens.shape[:2]
        worth = CPU_PASS_TOKENS if is_cpu(prompts.tokens.device) else GPU_PASS_TOKENS
        if not self._shares_prefixes or prompts.context or (count - 1) * length < worth:
            return None
        start = prompts.common_start()
        if start.tokens.shape[1] < max(worth / (count - 1), SMALLEST_COMMON_SHARE * length):
            return None
        self._fill(cache := KVCache(start, 0, self._driver.limit, False), start)
        return None if cache.has_constants else cache  # they may depend on the whole prompt

    def _fill(self, cache: KVCache, prompts: Prompts, common: KVCache | None = None) -> Tensor:
        self._driver.begin(cache)
        if common:
            cache.start_with(common)
        tokens = prompts.tokens[:, cache.length :]
        cache.advance(tokens.shape[1])
        return _step(self._next_logits, tokens, cache)

    def _window(self) -> int | None:
        if self.replays:
            return max(REPLAYED_WINDOW, 2 ** self.cache.length.bit_length())
        if self.compiles:
            return (self.cache.length // COMPILED_WINDOW + 1) * COMPILED_WINDOW
        return None

    def _run(self) -> Tensor:
        if not self.compiles:
            return _step(self._next_logits, self._tokens, self.cache)
        for tensor, axes in ((self._tokens, [0]), *self.cache.varying_axes()):
            if not hasattr(tensor, "_dynamo_weak_dynamic_indices"):
                torch._dynamo.maybe_mark_dynamic(tensor, axes)
        return _compiled_step()(self._next_logits, self._tokens, self.cache)


def _step(next_logits: Step, tokens: Tensor, cache: KVCache) -> Tensor:
    cache.locate(tokens.shape[1])
    return next_logits(tokens, cache)


@functools.cache
def _compiled_step() -> Callable[[Step, Tensor, KVCache], Tensor]:
    """All models share this function, and so torch's limit on its graphs."""
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(_step))
