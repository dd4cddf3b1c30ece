"""The state of a process's random streams, as data that loads under `weights_only=True`."""

import random
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    """The state of Python's, NumPy's and torch's streams, and of the stream on `device`."""
    kind, keys, *rest = np.random.get_state()
    numpy_state = (kind, np.asarray(keys).tobytes(), *rest)
    return {"python": random.getstate(), "numpy": numpy_state, **torch_random_state(device)}


def torch_random_state(device: torch.device) -> dict[str, Any]:
    """torch's part of `random_state`, which is the one that is quick enough to take at every step."""
    state = {"torch": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    """The inverse of `random_state`."""
    kind, keys, place, has_gauss, gauss = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state((kind, np.frombuffer(keys, dtype=np.uint32), place, has_gauss, gauss))
    torch.set_rng_state(state["torch"].cpu())
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)
