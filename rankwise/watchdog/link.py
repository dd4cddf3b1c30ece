"""The job's store, behind a thread, because a call to it never returns while its host is stopped."""

import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from rankwise.distributed.rings import internals

Result = TypeVar("Result")


class Link:
    def __init__(self, prefix: str) -> None:
        # Held so that a store hosted here outlives `destroy_process_group` until the peers have let go.
        self._shared: Any = internals.default_store()
        # A client of its own: the shared one is blocked whenever the main thread waits on a key.
        client = self._shared.clone()
        client.set_timeout(timedelta(days=20))  # an error then means that the store is gone, not slow
        self._store: Any = dist.PrefixStore(prefix, client)
        innermost = self._shared
        while isinstance(innermost, dist.PrefixStore):
            innermost = innermost.underlying_store
        in_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.hosted_by_rank_zero = isinstance(innermost, dist.TCPStore) and not in_launcher
        self.down = False
        self._busy_since: float | None = None
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="rankwise-store", daemon=True)
        self._thread.start()

    @property
    def stalled_for(self) -> float:
        since = self._busy_since
        return 0 if since is None else time.monotonic() - since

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
        self._store = self._shared = None

    def _serve(self) -> None:
        while request := self._requests.get():
            action, answer = request
            try:
                result = action(self._store)
            except RuntimeError:
                self.down, result = True, None  # for good: torch logs a long warning at each new try
            self._busy_since = None
            answer.set_result(result)
