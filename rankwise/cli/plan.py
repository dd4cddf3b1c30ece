"""`rankwise plan`: read the lengths, plan each budget, and report."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from rankwise.cli.arguments import plan_options, with_flags
from rankwise.cli.mix import mix_of, mix_summary
from rankwise.cli.plot import check_plot, draw
from rankwise.cli.report import render
from rankwise.cli.summary import Comparison, Summary, budget_summary, compare, data_summary, plain
from rankwise.lengths.manifests import Manifest, join, read_manifest
from rankwise.planning import as_lengths

_SECONDS_BEFORE_BAR = 0.5


def run_plan(arguments: argparse.Namespace) -> None:
    """Print the report. Raises ValueError if no budget can be planned, after printing what is known."""
    try:
        all_options = plan_options(arguments)
    except ValueError as error:
        raise ValueError(with_flags(error)) from None
    if arguments.plot is not None:
        check_plot(arguments.plot)
    manifests = _read(arguments.files, arguments.column)
    lengths = as_lengths(join(manifests))
    mix = mix_of(arguments, manifests)

    first: Comparison | None = None  # of the first budget that works
    budgets: list[Summary] = []
    for options in all_options:
        try:
            comparison = compare(lengths, options, arguments.ranks, arguments.seed, mix)
        except ValueError as error:
            budgets.append({"max_tokens": plain(options.max_tokens), "error": with_flags(error)})
        else:
            budgets.append(budget_summary(lengths, comparison))
            first = first or comparison
    working = [budget for budget in budgets if "error" not in budget]
    summary = {
        **data_summary(manifests, lengths, all_options[0]),
        "ranks": arguments.ranks,
        **(working[0] if working else {}),
        "budgets": budgets,
    }
    if mix is not None and first is not None:
        summary["mix"] = mix_summary(mix, first.plan)

    if not arguments.json:
        print(render(summary, arguments.oversize), flush=True)
    if first is None:
        raise ValueError(budgets[-1]["error"])
    if arguments.json:
        print(json.dumps(summary, indent=2), flush=True)
    if arguments.plot is not None:
        draw(arguments.plot, summary, lengths, first)


def _read(paths: Sequence[str], column: Sequence[str] | None) -> list[Manifest]:
    size = sum(map(os.path.getsize, paths))  # also finds a mistyped last name before the first file is read
    if not sys.stderr.isatty():
        return [read_manifest(path, column) for path in paths]
    from tqdm import tqdm

    width = shutil.get_terminal_size().columns or 80  # tqdm draws nothing on a terminal that has no size
    style: dict[str, Any] = {
        "desc": "Reading",
        "unit": "B",
        "unit_scale": True,
        "ncols": width,
        "nrows": 24,
        "leave": False,
    }
    with tqdm(total=size, delay=_SECONDS_BEFORE_BAR, **style) as bar:
        return [read_manifest(path, column, bar.update) for path in paths]
