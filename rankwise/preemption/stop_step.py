"""Ranks agree on the step after which all of them stop, at no cost to the steps before it.

Each rank has a thread that sleeps on one key of the job's store. A rank that is told to stop sets that key. Each
thread then posts the next step that its rank will finish, and holds the rank at that step's end until the latest of
those steps is known. No rank has passed that step, so all can stop there.
"""

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.check_in import EVERYONE, Meeting, is_hosted_by_rank_zero, unique_name
from rankwise.distributed.collectives import world_size

_EVENT = "event"  # set once, to a signal's number or to _CLOSED
_CLOSED = "closed"  # some rank will take no more steps, so no stop can be agreed
_AGREEMENT_SECONDS = 120.0  # the threads answer whatever their ranks are doing, unless a process is frozen
_CLOSING_SECONDS = 3.0


class StopStep:
    """Counts a rank's steps, and says at which one to stop.

    Attributes:
        own_signal: The signal that this rank received, if any.
        agreed_signal: The signal that the job stops for, once that is agreed.
    """

    def __init__(self) -> None:
        self.own_signal: int | None = None
        self.agreed_signal: int | None = None
        self._finished_steps = 0
        self._stop_after: int | None = None
        self._lock = threading.Lock()
        self._has_posted = False
        self._is_closed = False
        self._decided = threading.Event()
        self._error: RuntimeError | None = None
        self._store: Any = None
        self._thread: threading.Thread | None = None

    def connect(self, caller: str) -> None:
        """Join the other ranks, if there are any. Every rank must call."""
        if world_size() == 1:
            return
        name, shared = unique_name(caller), internals.default_store()
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        own_client = dist.PrefixStore(name, shared.clone())  # it is blocked for as long as the thread sleeps
        self._thread = threading.Thread(target=self._agree, args=(own_client,), name="rankwise-stop", daemon=True)
        self._thread.start()
        self._store = dist.PrefixStore(name, shared)
        if self.own_signal is not None:
            self._announce(str(self.own_signal))

    def ask_to_stop(self, signal_number: int) -> None:
        """Safe to call from a signal handler."""
        if self.own_signal is None:
            self.own_signal = signal_number
            self._announce(str(signal_number))

    def finish_step(self) -> bool:
        """Whether all ranks stop after this step. It blocks only while they are agreeing."""
        if self._thread is None:
            self.agreed_signal = self.own_signal
            return self.own_signal is not None
        with self._lock:
            if self.own_signal is None and not self._has_posted:
                self._finished_steps += 1
                return False
        self._decided.wait()
        if self._error is not None:
            raise self._error
        self._finished_steps += 1
        return self._finished_steps == self._stop_after

    def close(self) -> None:
        """This rank takes no more steps. The others need not call at the same time."""
        self._is_closed = True
        self._announce(_CLOSED)
        if self._thread is None:
            return
        self._thread.join(_CLOSING_SECONDS)
        if self._rank == 0 and is_hosted_by_rank_zero(self._store):
            # Torch logs an error in each thread that still sleeps on the store when it goes.
            deadline = time.monotonic() + _CLOSING_SECONDS
            while self._store.add("awake", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.01)
        self._store = None

    def _announce(self, event: str) -> None:
        if self._store is not None and not self._decided.is_set():
            with contextlib.suppress(RuntimeError):  # if the store is gone, the thread has ended too
                self._store.compare_set(_EVENT, "", event)

    def _agree(self, store: Any) -> None:
        event = _CLOSED
        try:
            event = _sleep_until_event(store)
            if event != _CLOSED:
                with self._lock:
                    self._has_posted = True
                    next_step = None if self._is_closed else self._finished_steps + 1
                meeting = Meeting(
                    store, self._rank, self._size, "the agreement on a step to stop at", _AGREEMENT_SECONDS
                )
                self._stop_after = meeting.attend(next_step, _latest_step)
                self.agreed_signal = int(event)
            store.add("awake", 1)
        except RuntimeError as error:
            self._error = error if event != _CLOSED else None
        finally:
            self._decided.set()


def _sleep_until_event(store: Any) -> str:
    while True:
        with contextlib.suppress(dist.DistStoreError):  # only a timeout; a lost connection is another error
            store.wait([_EVENT], timedelta(days=20))  # torch's timeouts overflow after 24 days
            return store.get(_EVENT).decode()


def _latest_step(next_steps: list[Any]) -> dict[str, int | None]:
    return {EVERYONE: None if None in next_steps else max(next_steps)}
