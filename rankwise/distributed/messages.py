"""Ranks as error messages and reports show them."""

from collections.abc import Iterable

_MOST_RUNS = 16  # so that a message stays short in a job of any size


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 2, 4-63"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS]]
    left_out = sum(len(run) for run in runs[_MOST_RUNS:])
    noun = "ranks" if len(ordered) > 1 else "rank"
    return f"{noun} {', '.join(shown)}" + (f" and {left_out} more" if left_out else "")
