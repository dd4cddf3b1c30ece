"""What a loader does about examples that are left out: it counts and logs them."""

import hashlib
import logging
from numbers import Real
from typing import Any

from rankwise.distributed import internals
from rankwise.distributed.collectives import world_size
from rankwise.progress.tally import plain
from rankwise.sources.base import Batches
from rankwise.sources.collating import BadExampleError
from rankwise.state.position import StepInfo

logger = logging.getLogger("rankwise")

# A stream's size is unknown, and a few bad examples at its start say little of their share.
_LEAST_EXAMPLES_OF_A_STREAM = 10_000


class SkippedExamples:
    """Counts and logs an epoch's skipped examples, and raises when they pass `share` of its examples.

    The ranks add theirs up in the process group's store, so a batch with no bad example costs no communication.
    """

    def __init__(self, share: float) -> None:
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= share <= 1:
            raise ValueError(
                f"skip_bad_examples={share!r} is not a share. Give the largest share of the examples that may be "
                "skipped, from 0 to 1, such as 0.01."
            )
        self.share: float = float(share)
        self._epoch_key: str = ""
        self._own: set[str] = set()

    @property
    def count(self) -> int:
        """The examples that all ranks have skipped so far in the latest epoch."""
        return self._add_up([]) if self.share else 0

    def figures(self) -> dict[str, float]:
        """What goes to a framework's loggers."""
        return {"rankwise/skipped_examples": self.count} if self.share else {}

    def watch(self, batches: Batches, *, epoch_key: Any, examples: int | None, replicas: int) -> Batches:
        """Passes the batches on. `epoch_key` tells this epoch of this data from others, alike on all ranks."""
        key = "rankwise/skipped/" + hashlib.sha256(repr(epoch_key).encode()).hexdigest()[:16]
        if key != self._epoch_key:
            self._epoch_key, self._own = key, set()
        own_examples = 0
        for step, batch in batches:
            own_examples += len(step.skipped) + (0 if step.filler else len(step.indices))
            if step.skipped or (step.last and self._own):
                least = 0 if step.last else _LEAST_EXAMPLES_OF_A_STREAM
                self._record(step, examples or max(own_examples * replicas, least))
            yield step, batch

    def _record(self, step: StepInfo, examples: int) -> None:
        count = self._add_up([bad.name for bad in step.skipped])
        for bad in step.skipped:
            logger.warning("rankwise: skipped %s (%s); %d so far in this epoch", *map(plain, bad), count)
        if count > self.share * examples * (1 + 1e-9):
            latest = " The latest is {} ({}).".format(*step.skipped[-1]) if step.skipped else ""
            raise BadExampleError(
                f"{count} examples could not be read, which is more than skip_bad_examples={self.share:g} of "
                f"{examples}, so the run stops.{latest} Repair the data, or raise skip_bad_examples."
            )

    def _add_up(self, names: list[str]) -> int:
        """Adds these examples to the epoch's, and gives their number. Each counts once, however often it is read."""
        self._own.update(names)
        if world_size() == 1:
            return len(self._own)
        store = internals.default_store()
        new = sum(store.add(f"{self._epoch_key}/{name}", 1) == 1 for name in names)
        return store.add(self._epoch_key, new)
