"""Callbacks for any Lightning project, under `lightning.pytorch` or `pytorch_lightning`."""

from lit_optim.callbacks.batch_size_finder import BatchSizeFinder
from lit_optim.callbacks.compile import Compile
from lit_optim.callbacks.doctor import Doctor
from lit_optim.callbacks.ema import EMA
from lit_optim.callbacks.gpu_monitor import GPUMonitor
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
    "Doctor",
    "GPUMonitor",
    "LastCheckpoint",
    "NaNGuard",
    "OOMGuard",
    "Speedups",
    "ThroughputLogger",
]
