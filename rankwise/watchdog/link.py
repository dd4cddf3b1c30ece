"""The job's store, behind a thread, because a call to it never returns while its host is stopped."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.check_in import is_hosted_by_rank_zero

Result = TypeVar("Result")
_STALLED_AFTER = 2.0  # seconds


class Link:
    """Runs calls on `client`. `owner` is held, so that a store hosted here outlives `destroy_process_group`."""

    def __init__(self, client: Any, *, owner: Any = None, hosted_by_rank_zero: bool = False) -> None:
        self._store, self._owner = client, owner
        self.hosted_by_rank_zero = hosted_by_rank_zero
        self.down = False
        self._busy_since: float | None = None
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="rankwise-store", daemon=True)
        self._thread.start()

    @classmethod
    def to_job_store(cls, prefix: str) -> "Link":
        shared = internals.default_store()
        # A client of its own: the shared one is blocked whenever the main thread waits on a key.
        client = shared.clone()
        client.set_timeout(timedelta(days=20))  # an error then means that the store is gone, not slow
        return cls(dist.PrefixStore(prefix, client), owner=shared, hosted_by_rank_zero=is_hosted_by_rank_zero(shared))

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _STALLED_AFTER

    def call(self, action: Callable[[Any], Result], patience: float = 1) -> Result | None:
        """The action's result, or None if the store is gone or does not answer in time."""
        if self.down or self._busy_since is not None:
            return None
        self._busy_since = time.monotonic()
        answer: futures.Future[Result | None] = futures.Future()
        self._requests.put((action, answer))
        return answer.result() if futures.wait([answer], patience).done else None

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join(1)
        self._store = self._owner = None

    def _serve(self) -> None:
        while request := self._requests.get():
            action, answer = request
            try:
                result = action(self._store)
            except RuntimeError:
                self.down, result = True, None  # for good: torch logs a long warning at each new try
            self._busy_since = None
            answer.set_result(result)
