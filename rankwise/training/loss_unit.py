"""Tells a loader what the loss is a mean over, so that it makes its optimizer steps fair in that unit."""

from contextlib import closing
from typing import Any

import numpy as np

from rankwise.loading.loader import Loader
from rankwise.planning.cost import both_sides
from rankwise.planning.options import LossUnit
from rankwise.sources.indexed import IndexedSource
from rankwise.training.counts import Counter, read
from rankwise.training.divisor import goes_by_length
from rankwise.training.trials import read_out_of_turn

_PROBES = 24
_CANDIDATES = 4096


def tell_loss_unit(loader: Loader[Any], counter: Counter) -> None:
    """Call as early as can be, on every rank. It does nothing after a pass or a resume, or for a second loss."""
    revisions = loader.state.revisions
    if counter.count is not None and revisions.wants_loss_unit:
        revisions.learn_loss_unit(_unit_of(loader, counter), size=lambda: (len(loader), loader.accumulation))


def _unit_of(loader: Loader[Any], counter: Counter) -> LossUnit | None:
    counts = list(counter.parts.values())
    if "examples" in counts:
        return "examples"
    # A class label or a short answer makes a mean over labels a mean over examples.
    probes = _probe(loader, counter)
    if probes is None:
        return "tokens" if all(count == "labels" for count in counts) else None
    lengths, parts = probes[:, 0], probes[:, 1:].T
    by_length = [
        goes_by_length(np.column_stack([part, np.ones_like(lengths), lengths])) for part in parts if part.any()
    ]
    return "tokens" if all(by_length) else "examples"


def _probe(loader: Loader[Any], counter: Counter) -> np.ndarray | None:
    """The length and the counts of a few examples from short to long, or None if those cannot be had."""
    source = loader.source
    if not isinstance(source, IndexedSource) or not len(source.lengths):
        return None
    candidates = np.arange(0, len(source.lengths), max(1, len(source.lengths) // _CANDIDATES))
    by_length = candidates[np.argsort(both_sides(source.lengths[candidates]), kind="stable")]
    chosen = np.unique(by_length[((np.arange(_PROBES) + 0.5) * len(by_length) / _PROBES).astype(int)])
    try:
        with closing(read_out_of_turn(loader, [([index], None) for index in chosen.tolist()], epoch=None)) as made:
            rows = [
                [source.lengths[indices].sum(), *map(read, counter.prepare_parts(batch, 1)())]
                for batch, indices in made
                if indices
            ]
    except Exception:  # `count` may need what only the training loop adds
        return None
    probes = np.array(rows)
    return probes if len(rows) and np.ptp(probes[:, 0]) else None
