"""Shows a bar in a notebook, as one output that is updated in place. It needs no widgets."""

import sys
from typing import Any

from rich.console import Console
from rich.text import Text

from rankwise.progress.frame import Frame

_WIDTH = 100


def is_notebook() -> bool:
    """Whether this process is a Jupyter or Colab kernel."""
    return "IPython" in sys.modules and Console().is_jupyter


class Notebook:
    """The cell's own output is left alone, and follows the bar."""

    def __init__(self) -> None:
        self._output: Any = None

    def show(self, frame: Frame) -> None:
        """Draws a frame in place of the last one."""
        from IPython.display import display

        lines = (Text.assemble(*((part.text, part.style or "") for part in line)) for line in frame.lines(_WIDTH))
        text = Text("\n").join(lines)
        if self._output is None:
            self._output = display(text, display_id=True)
        else:
            self._output.update(text)

    def close(self, frame: Frame | None) -> None:
        """Leaves the last frame in the notebook."""
        if frame is not None:
            self.show(frame)
