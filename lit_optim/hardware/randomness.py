"""The global random state of Python, NumPy and torch, as plain data."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lit_optim.hardware.device import is_cpu


def get_random_state(device: torch.device) -> dict[str, Any]:
    name, key, *rest = np.random.get_state()
    states = [torch.get_rng_state()]
    if not is_cpu(device):
        states.append(torch.get_device_module(device).get_rng_state(device))
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *rest),
        "torch": states,
    }


def set_random_state(device: torch.device, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"][0])
    if len(state["torch"]) > 1 and not is_cpu(device):
        torch.get_device_module(device).set_rng_state(state["torch"][1], device)


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    state = get_random_state(device)
    try:
        yield
    finally:
        set_random_state(device, state)
