"""A short name for a set of lengths, by which ranks and checkpoints tell data apart."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike


def digest(lengths: ArrayLike) -> str:
    """The first 16 hex digits of the SHA-256 of the lengths as little-endian float64. Checkpoints hold it."""
    values = np.ascontiguousarray(lengths, dtype="<f8")
    return hashlib.sha256(values.data).hexdigest()[:16]
