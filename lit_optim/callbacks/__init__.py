"""Callbacks for any Lightning project, under `lightning.pytorch` or `pytorch_lightning`."""

from lit_optim.callbacks.batch_size_finder import BatchSizeFinder
from lit_optim.callbacks.compile import Compile
from lit_optim.callbacks.decoding_task import DecodingTask
from lit_optim.callbacks.doctor import Doctor
from lit_optim.callbacks.ema import EMA
from lit_optim.callbacks.exact_match import TrueARExactMatch
from lit_optim.callbacks.gpu_monitor import GPUMonitor
from lit_optim.callbacks.kv_cache_eval import KVCacheEval
from lit_optim.callbacks.last_checkpoint import LastCheckpoint
from lit_optim.callbacks.nan_guard import NaNGuard
from lit_optim.callbacks.oom_guard import OOMGuard
from lit_optim.callbacks.speedups import Speedups
from lit_optim.callbacks.throughput import ThroughputLogger
from lit_optim.training.batches import BatchCount

__all__ = [
    "EMA",
    "BatchCount",
    "BatchSizeFinder",
    "Compile",
    "DecodingTask",
    "Doctor",
    "GPUMonitor",
    "KVCacheEval",
    "LastCheckpoint",
    "NaNGuard",
    "OOMGuard",
    "Speedups",
    "ThroughputLogger",
    "TrueARExactMatch",
]
