"""The "raise" mode: turns a wait that would never end into an error in the waiting thread."""

import contextlib
import ctypes
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.watchdog.heartbeats import Wait
from rankwise.watchdog.waits import group_key

_UNUSED_TAG = 0x7FFF5257


def close_gloo_group(wait: Wait) -> None:
    """Make a thread that is blocked on a gloo group raise. The group is unusable afterwards.

    Neither `abort` nor `shutdown` does that, but a receive that times out closes the group's connections.
    """
    groups: list[Any] = [group for group in internals.open_groups() if group_key(group) == wait.group]
    for group in groups:
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=10))


def raise_in_thread(thread_id: int, report: str) -> None:
    """Make a thread raise as soon as it runs Python again.

    An aborted NCCL collective just returns, with wrong values. This keeps the program from using them.
    """

    class JobFailedError(dist.DistBackendError):
        def __init__(self, message: str = report) -> None:  # Python builds it with no arguments
            super().__init__(message)

        def __reduce__(self) -> tuple[Any, ...]:
            return dist.DistBackendError, self.args

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(JobFailedError))


def abort_nccl_groups() -> None:
    """End every NCCL kernel of this rank, which frees a thread that waits for the GPU."""
    backends = list(filter(None, map(internals.nccl_backend, internals.open_groups())))
    for backend in backends:
        # Never freed: on torch 2.11 the destructor waits for a thread that sleeps 8 minutes after a timeout.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    with internals.one_nccl_call(backends):  # aborted one by one, communicators can wait for each other
        for backend in backends:
            backend.abort()


def wait_for_gradients(*_: object) -> None:
    """An optimizer hook. Without it the step would already be queued, and would apply a failed reduction."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream().synchronize()
        if internals.nccl_has_failed():
            raise dist.DistBackendError("An NCCL collective has failed, so the gradients are not to be trusted.")
