"""Preemption as its users see it."""

import atexit
import os
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize

import torch.distributed as dist

from rankwise.distributed.check_in import EVERYONE, check_in, require_world
from rankwise.distributed.collectives import world_size
from rankwise.distributed.signals import SignalListener
from rankwise.preemption import slurm
from rankwise.preemption.stop_step import StopStep
from rankwise.preemption.workers import WorkerShield


class Preemption:
    """When any rank gets SIGTERM, all ranks stop after the same optimizer step, save, and exit with status 0.

    Under SLURM it also listens for SIGUSR1, and requeues the job. A step gains no collective. Every rank must build
    one at the same point: in the main thread, after the process group has started, before the loop.

    Args:
        save: Writes the checkpoint. It is called on every rank, so it may use collectives.
        signals: The signals to stop for, in place of the usual ones.
        requeue: Whether to requeue a SLURM job after saving. A job that was cancelled is never requeued.

    Example:
        preemption = Preemption(save=lambda: fabric.save("preempted.ckpt", state))
        for batch in loader:
            ...
            optimizer.step()
            preemption.check()
    """

    def __init__(
        self, save: Callable[[], object], *, signals: Sequence[int] | None = None, requeue: bool = True
    ) -> None:
        if dist.is_initialized() or os.environ.get("WORLD_SIZE", "1") != "1":
            require_world("Preemption")
        if signals is None:
            signals = [signal.SIGTERM, signal.SIGUSR1] if slurm.job_id() else [signal.SIGTERM]
        self._save, self._requeue = save, requeue
        self._pid = os.getpid()
        self._is_closed = self._is_stopping = False
        self._stop_step = StopStep()
        self._shield: WorkerShield | None = WorkerShield(signals)
        self._listeners = [SignalListener(number, self._stop_step.ask_to_stop) for number in signals]
        try:
            self._stop_step.connect("Preemption")
        except BaseException:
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
        self._save()
        if world_size() == 1:
            self._after_saving([])
        else:
            check_in("Preemption.check", None, self._after_saving)
        self._release()
        raise SystemExit(0)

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

    def _after_saving(self, _check_ins: list[object]) -> dict[str, None]:
        """Runs on rank 0, once all ranks have saved. The others wait for its answer."""
        number, job = self._stop_step.agreed_signal, slurm.job_id()
        assert number is not None
        sentences = [f"rankwise: the job received {signal.Signals(number).name}, saved a checkpoint and stops."]
        # scancel sends SIGTERM too, and requeuing would bring the cancelled job back.
        if job and self._requeue and not (number == signal.SIGTERM and slurm.is_being_ended(job)):
            sentences.append(slurm.requeue(job))
        print(*sentences, file=sys.stderr, flush=True)
        return {EVERYONE: None}

    def _release(self) -> None:
        if self._is_closed or os.getpid() != self._pid:
            return
        self._is_closed = True
        atexit.unregister(self._release)
        self._finalizer.cancel()
        self._stop_step.close()
        if not self._is_stopping:  # a requeue sends SIGTERM, which must not cut the program's cleanup short
            self._stop_listening()

    def _stop_listening(self) -> None:
        self._shield = None
        for listener in self._listeners:
            listener.remove()
