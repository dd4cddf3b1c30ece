"""The lengths that the benchmarks run on, each with its budget."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from rankwise.planning import as_lengths

# The budgets at which these public sets are usually compared, by the first word of the file's name.
_BUDGETS = {"librispeech": 200, "openchat": 16_384, "squad": 8192, "protein": 16_384, "gsm8k": 4096}


class LengthSet(NamedTuple):
    name: str
    lengths: np.ndarray
    budget: float


def long_tailed(count: int, seed: int = 0) -> np.ndarray:
    return np.clip(np.random.default_rng(seed).lognormal(5.5, 0.8, count), 1, 4096).astype(np.int64)


def length_sets(folder: Path | None) -> list[LengthSet]:
    sets = []
    for path in sorted(folder.glob("*.npy")) if folder else []:
        name, lengths = path.stem.split("_")[0], as_lengths(np.load(path))
        sets.append(LengthSet(name, lengths, _BUDGETS.get(name, 8 * lengths.max())))
    rng = np.random.default_rng(2027)
    outliers = np.append(rng.normal(120, 30, 40_000).clip(1).astype(int), rng.integers(2000, 4000, 20))
    ties = rng.choice([32, 64, 100, 128, 200, 256, 512], 30_000, p=[0.1, 0.2, 0.05, 0.3, 0.05, 0.2, 0.1])
    made = {"long tail": long_tailed(30_000, 2027), "outliers": rng.permutation(outliers), "ties": ties}
    return sets + [LengthSet(f"{name} (made)", as_lengths(lengths), 8192) for name, lengths in made.items()]
