"""A clock that moves as a model with a known cost would move it."""

import numpy as np

TEXT = np.random.default_rng(0).lognormal(3.3, 0.9, 2500).clip(1, 200).astype(int)


class Clock:
    """It stands in for the `time` module. `noise` varies every reading, and `stalls` is the share that are held up."""

    def __init__(self, quadratic_length=np.inf, fixed=0.0, noise=0.0, stalls=0.0, seed=0, cost=None):
        self.cost = cost or (lambda lengths: lengths + lengths**2 / quadratic_length)
        self.fixed, self.noise, self.stalls = fixed, noise, stalls
        self.rng, self.now, self.readings = np.random.default_rng(seed), 0.0, 0

    def perf_counter(self):
        self.readings += 1
        return self.now

    def compute(self, lengths):
        lengths = np.asarray(lengths, dtype=float)
        cost = self.fixed + np.sum(self.cost(lengths))
        stall = self.rng.uniform(2, 20) if self.rng.random() < self.stalls else 1
        self.now += 1e-5 * cost * stall * self.rng.lognormal(0, self.noise)

    def forward(self, batch):
        rows, length = batch["tokens"].shape
        self.compute([length] * rows)
