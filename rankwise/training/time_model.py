"""A batch's time as a fixed part, a part for each token and a part for each pair of tokens."""

from typing import NamedTuple

import numpy as np

from rankwise.planning.arrays import Floats


class Work(NamedTuple):
    """What some batches ask of a model, padding counted. Both arrays have one entry for each batch."""

    tokens: Floats  # the sum of n over the examples
    pairs: Floats  # the sum of n*n, which is what attention works through


def work_of(lengths: Floats, *, packed: bool) -> tuple[float, float]:
    """The tokens and the pairs of one batch with these examples, over both sides."""
    computed = lengths if packed else np.broadcast_to(lengths.max(axis=0, initial=0), lengths.shape)
    return float(computed.sum()), float(np.square(computed).sum())


class TimeModel(NamedTuple):
    """Seconds for a batch, for a token and for a pair of tokens."""

    fixed: float
    token: float
    pair: float
    pair_error: float  # the standard error of `pair`

    def seconds(self, work: Work) -> Floats:
        return self.fixed + self.token * work.tokens + self.pair * work.pairs

    @property
    def quadratic_length(self) -> float:
        """The length at which an example's pairs cost as much as its tokens. Times give it to two digits at best."""
        return float(f"{self.token / self.pair:.2g}")


def fit_times(work: Work, seconds: Floats, *, has_fixed_part: bool) -> TimeModel | None:
    """The model with the least relative error, or None if these batches cannot tell tokens from pairs.

    Batches of one size cannot tell the fixed part from the tokens', so leave it out for them.
    """
    columns = [work.tokens, work.pairs]
    if has_fixed_part:
        columns.append(np.ones_like(seconds))
    # A slow batch's time varies more, so each batch is scaled to a time of one.
    design = np.stack(columns, axis=1) / seconds[:, None]
    scales = np.linalg.norm(design, axis=0)
    spare = len(seconds) - len(columns)
    if spare < 1 or not scales.all() or np.linalg.matrix_rank(design / scales, tol=1e-6) < len(columns):
        return None
    inverse = np.linalg.pinv(design / scales) / scales[:, None]
    rates = inverse.sum(axis=1)
    noise = np.linalg.norm(design @ rates - 1) / np.sqrt(spare)
    pair_error = noise * np.linalg.norm(inverse[1])

    # Noise can push the rate of tokens below zero where attention is nearly all of the time.
    least_token_rate = 0.01 * abs(rates[1]) * work.pairs.sum() / work.tokens.sum()
    fixed = rates[2] if has_fixed_part else 0.0
    return TimeModel(float(fixed), float(max(rates[0], least_token_rate)), float(rates[1]), float(pair_error))
