"""The global random state of Python, NumPy and torch, as plain data."""

import random
from typing import Any

import numpy as np
import torch

from lit_optim.hardware import device as hardware


def get_random_state(device: torch.device) -> dict[str, Any]:
    name, key, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *rest),
        "torch": hardware.get_random_state(device),
    }


def set_random_state(device: torch.device, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    hardware.set_random_state(device, state["torch"])
