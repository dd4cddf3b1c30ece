"""Preemption as its users see it."""

import atexit
import inspect
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist

from rankwise.distributed.check_in import check_in, clear_store_for_restart, require_world
from rankwise.distributed.collectives import world_size
from rankwise.distributed.processes import pid_space
from rankwise.distributed.signals import Preempted, SignalListener
from rankwise.preemption import slurm
from rankwise.preemption.atomic import atomic_path
from rankwise.preemption.stop_step import StopStep
from rankwise.preemption.workers import WorkerShield

UNFINISHED_STATUS = 128 + signal.SIGTERM  # as a shell reports a process that SIGTERM ended


class Preemption:
    """When any rank gets SIGTERM, all ranks stop after the same optimizer step, save, and exit with status 143.

    Under SLURM it also listens for SIGUSR1, and requeues the job. A step gains no collective. Every rank must build
    one at the same point: in the main thread, after the process group has started, before the loop.

    Args:
        save: Writes the checkpoint. It is called on every rank, so it may use collectives. If there is a `path`, it
            gets a temporary path to write to; otherwise it gets no argument, and must be atomic by itself.
        path: The checkpoint's file or folder, or an fsspec URL. It changes only once all ranks have written.
        signals: The signals to stop for, in place of the usual ones.
        requeue: Whether to requeue a SLURM job after saving. A job that was cancelled is never requeued.

    Example:
        preemption = Preemption(lambda path: fabric.save(path, state), "last.ckpt")
        for batch in loader:
            ...
            optimizer.step()
            preemption.check()
    """

    def __init__(
        self,
        save: Callable[..., object],
        path: str | os.PathLike[str] | None = None,
        *,
        signals: Sequence[int] | None = None,
        requeue: bool = True,
    ) -> None:
        _check_arguments(save, path)
        if dist.is_initialized() or os.environ.get("WORLD_SIZE", "1") != "1":
            require_world("Preemption")
        if signals is None:
            signals = [signal.SIGTERM, signal.SIGUSR1] if slurm.job_id() else [signal.SIGTERM]
        self._save, self._path, self._requeue = save, path, requeue
        self._pid = os.getpid()
        self._is_closed = self._is_stopping = False
        self._stop_step = StopStep()
        self._shield = WorkerShield(signals)
        self._listeners = [SignalListener(number, self._stop_step.ask_to_stop) for number in signals]
        try:
            self._stop_step.connect("Preemption")
        except BaseException:
            self._shield.lift()
            self._stop_listening()
            raise
        atexit.register(self._release)
        self._finalizer = Finalize(None, self._release, exitpriority=100)  # children of multiprocessing skip atexit

    def check(self) -> None:
        """Call on every rank after each optimizer step, and its schedulers. Saves and raises `SystemExit` if asked."""
        if self._is_closed:
            raise RuntimeError("This Preemption is closed, so a signal would end the job unsaved. Build a new one.")
        if not self._stop_step.finish_step():
            return
        self._is_stopping = True
        self.save()
        space = pid_space()
        own = {"space": space, "pid": os.getpid()}
        if world_size() == 1:
            neighbours = self._after_saving([own])[space]
        else:
            neighbours = check_in("Preemption.check", own, self._after_saving, audience=space)
        self._release()
        # Under Lightning's own launcher, a rank starts the others and gives the job's status. If one of them failed,
        # the launcher would kill that rank in the middle of its cleanup.
        was_started_by_a_rank = os.getppid() in neighbours
        raise Preempted(0 if was_started_by_a_rank else UNFINISHED_STATUS)

    def save(self) -> None:
        """Saves now and goes on, for the kills that come with no warning. Every rank must call."""
        if self._path is None:
            self._save()
            return
        with atomic_path(self._path) as temporary:
            self._save(temporary)

    def close(self) -> None:
        """Stop listening. A signal that came after the last `check` then has its usual effect."""
        unheeded = None if self._is_closed or self._is_stopping else self._stop_step.own_signal
        self._release()
        if unheeded is not None and signal.getsignal(unheeded) == signal.SIG_DFL:
            signal.raise_signal(unheeded)

    def __enter__(self) -> "Preemption":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._release()  # the error must get to be seen

    def _after_saving(self, processes: list[dict[str, Any]]) -> dict[str, list[int]]:
        """Runs on rank 0, once all ranks have saved. The others wait to hear the process ids of their neighbours."""
        number, job = self._stop_step.agreed_signal, slurm.job_id()
        assert number is not None
        sentences = [f"rankwise: the job received {signal.Signals(number).name}, saved a checkpoint and stops."]
        # scancel sends SIGTERM too, and requeuing would bring the cancelled job back.
        if job and self._requeue and not (number == signal.SIGTERM and slurm.is_being_ended(job)):
            sentences.append(slurm.requeue(job))
        print(*sentences, file=sys.stderr, flush=True)
        clear_store_for_restart()
        neighbours = defaultdict(list)
        for process in processes:
            neighbours[process["space"]].append(process["pid"])
        return neighbours

    def _release(self) -> None:
        if self._is_closed or os.getpid() != self._pid:
            return
        self._is_closed = True
        atexit.unregister(self._release)
        self._finalizer.cancel()
        self._stop_step.close()
        self._shield.lift()
        if not self._is_stopping:  # a requeue sends SIGTERM, which must not cut the program's cleanup short
            self._stop_listening()

    def _stop_listening(self) -> None:
        for listener in self._listeners:
            listener.remove()


def _check_arguments(save: Callable[..., object], path: str | os.PathLike[str] | None) -> None:
    """A mistake would otherwise show only when the job is preempted, and cost its checkpoint."""
    try:
        inspect.signature(save).bind(*([] if path is None else [path]))
    except ValueError:
        return  # some built-in functions have no signature
    except TypeError as error:
        raise TypeError(
            f"With path={path!r}, `save` could not be called when the job is preempted: {error}. "
            "Give a path and a function of one path, as in Preemption(lambda path: ..., 'last.ckpt')."
        ) from None
