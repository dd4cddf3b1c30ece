"""Moved to `rankwise.hooks`."""

from rankwise.hooks.optimizers import *  # noqa: F403
