"""Moved to `rankwise.hooks`."""

from rankwise.hooks.metrics import *  # noqa: F403
