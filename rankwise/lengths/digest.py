"""A short name for a set of lengths, by which ranks and checkpoints tell data apart."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

from rankwise.planning.arrays import Floats
from rankwise.planning.cost import users_costs
from rankwise.planning.groups import Groups
from rankwise.planning.options import PlanOptions


def digest(lengths: ArrayLike) -> str:
    """The first 16 hex digits of the SHA-256 of the lengths as little-endian float64. Checkpoints hold it."""
    values = np.ascontiguousarray(lengths, dtype="<f8")
    return hashlib.sha256(values.data).hexdigest()[:16]


def digests_of(lengths: Floats, groups: Groups | None, options: PlanOptions) -> dict[str, str]:
    """Digests of the groups and of what `cost` gives, if there are any, for the ranks to compare."""
    digests = {}
    if groups is not None:
        digests["groups"] = digest(groups.numbers)
    if options.cost is not None:
        digests["cost's values"] = digest(users_costs(lengths, options))
    return digests
