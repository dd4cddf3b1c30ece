"""One progress bar for a whole job."""

from rankwise.progress.bar import Bar
from rankwise.progress.limits import Limits
from rankwise.progress.rank_zero import is_rank_zero, print_once
from rankwise.progress.tally import Tally
from rankwise.progress.terminal import MakeWay

__all__ = ["Bar", "Limits", "MakeWay", "Tally", "is_rank_zero", "print_once"]
