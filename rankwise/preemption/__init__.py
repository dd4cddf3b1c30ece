"""Stopping a whole job at one optimizer step, with a checkpoint, when any of its ranks is told to."""

from rankwise.preemption.preemption import Preemption

__all__ = ["Preemption"]
