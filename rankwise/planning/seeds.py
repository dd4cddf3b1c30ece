"""The random streams. Each is a pure function of its arguments, so no rank needs to talk to another."""

import numpy as np

_SHARED, _RANK, _WORKER, _DEALING = range(4)


def shared_stream(seed: int, epoch: int) -> np.random.Generator:
    """Decides the batches and which rank owns each. A rank in this seed would lose and repeat examples."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_SHARED, epoch)))


def dealing_stream(seed: int, epoch: int) -> np.random.Generator:
    """Decides which rank owns each batch, where the optimizer steps were chosen first."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_DEALING, epoch)))


def rank_stream(seed: int, rank: int, epoch: int) -> np.random.Generator:
    """Decides which of a rank's batches comes next, and the order inside it."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_RANK, epoch, rank)))


def worker_seeds(seed: int, rank: int, epoch: int, *work: int) -> list[int]:
    """Seeds for Python, NumPy and torch in the worker that does one piece of `work`, such as a step."""
    return np.random.SeedSequence(seed, spawn_key=(_WORKER, epoch, rank, *work)).generate_state(3).tolist()
