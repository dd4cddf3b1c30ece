"""Lays a bar out for a given width."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style

from rankwise.progress.tally import Tally

Line = list[Segment]

_GAP = "  "
_LEAST_BAR_WIDTH = 5
_MOST_BAR_WIDTH = 60
_TIMING_WIDTH = len("59m59s left")  # held free, so that the bars keep their length as the time runs down

_TITLE = Style(bold=True)
_DONE = (Style(color="green"), Style(color="cyan"))  # in the first row, and in the others
_TO_DO = Style(color="bright_black")
_RATE = Style(color="cyan")


@dataclass
class Frame:
    """All that a bar shows at one moment. Its text is never read as markup."""

    rows: list[tuple[Tally, str]]  # each with its timing
    rates: list[str]
    values: list[str]

    def lines(self, width: int, *, ascii_only: bool = False) -> list[Line]:
        """The rows, and beneath them the rates and the values, wrapped. No line is wider than `width`."""
        return [
            *self._rows(width, "#-" if ascii_only else "━─"),
            *([Segment(line, _RATE)] for line in _wrapped(self.rates, width)),
            *([Segment(line)] for line in _wrapped(self.values, width)),
        ]

    def _rows(self, width: int, strokes: str) -> Iterator[Line]:
        tallies = [tally for tally, _ in self.rows]
        title_width = max(cell_len(tally.title) for tally in tallies)
        position_width = max(map(_position_width, tallies))
        name_width = max(len(tally.name) for tally in tallies)
        timing_width = max(_TIMING_WIDTH, *(len(timing) for _, timing in self.rows))
        figures_width = position_width + 1 + name_width + len(_GAP) + timing_width
        room = width - figures_width - 2 * len(_GAP)
        titles_stand_alone = room - title_width < _LEAST_BAR_WIDTH
        bar_width = min(_MOST_BAR_WIDTH, room - (0 if titles_stand_alone else title_width))

        for number, (tally, timing) in enumerate(self.rows):
            figures = f"{tally.position():>{position_width}} {tally.name:<{name_width}}{_GAP}{timing}".rstrip()
            if titles_stand_alone:
                yield from ([Segment(line, _TITLE)] for line in chop_cells(tally.title, width))
            if bar_width < _LEAST_BAR_WIDTH:
                yield from ([Segment(line)] for line in _wrapped([f"{tally.position()} {tally.name}", timing], width))
                continue
            done = min(bar_width, bar_width * tally.count // tally.total) if tally.total else 0
            yield [
                Segment(("" if titles_stand_alone else set_cell_size(tally.title, title_width)) + _GAP, _TITLE),
                Segment(strokes[0] * done, _DONE[number > 0]),
                Segment((strokes[1] if tally.total else " ") * (bar_width - done), _TO_DO),
                Segment(_GAP + figures),
            ]


def _position_width(tally: Tally) -> int:
    """The room that a position will need at its total."""
    return max(len(tally.position()), len(f"{tally.total}/{tally.total}") if tally.total else 0)


def _wrapped(items: Sequence[str], width: int) -> list[str]:
    """Fills lines with whole items. Only an item that is wider than a line is split."""
    lines: list[str] = []
    room = 0
    for item in filter(None, items):
        needed = len(_GAP) + cell_len(item)
        if needed <= room:
            lines[-1] += _GAP + item
            room -= needed
        else:
            lines += [item] if cell_len(item) <= width else chop_cells(item, width)
            room = width - cell_len(lines[-1])
    return lines
