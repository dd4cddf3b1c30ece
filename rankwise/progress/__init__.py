"""One progress bar for a whole job."""

from rankwise.progress.bar import Bar
from rankwise.progress.rank_zero import is_rank_zero, print_once

__all__ = ["Bar", "is_rank_zero", "print_once"]
