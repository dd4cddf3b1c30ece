"""Takes over an ordinary DataLoader, so that a script keeps its steps and only its batches change."""

from rankwise.takeover.dataloader import take_over
from rankwise.takeover.options import Lengths, TakeoverOptions
from rankwise.takeover.start_line import start_line
from rankwise.takeover.steps import StockEpoch, Takeover, keep_steps

__all__ = ["Lengths", "StockEpoch", "Takeover", "TakeoverOptions", "keep_steps", "start_line", "take_over"]
