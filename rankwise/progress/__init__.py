"""One progress bar for a whole job."""

from rankwise.progress.bar import Bar
from rankwise.progress.rank_zero import print_once, speaks

__all__ = ["Bar", "print_once", "speaks"]
