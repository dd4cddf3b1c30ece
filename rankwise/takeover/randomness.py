"""Lets us run a user's dataset and collator without changing the run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from rankwise.state.randomness import random_state, set_random_state


@contextmanager
def fixed_randomness() -> Iterator[None]:
    """Gives the block the same random numbers on every rank, and puts the user's streams back afterwards."""
    device = torch.device("cpu")
    before = random_state(device)
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    try:
        yield
    finally:
        set_random_state(before, device)
