"""`rankwise plan`: read the lengths, plan each budget, and report."""

import argparse
import json
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from rankwise.cli.arguments import plan_options, with_flags
from rankwise.cli.comparison import Comparison, compare
from rankwise.cli.mix import mix_of, mix_summary
from rankwise.cli.plot import check_plot, draw
from rankwise.cli.report import render
from rankwise.cli.summary import Summary, budget_summary, data_summary, groups_summary, plain
from rankwise.lengths.manifests import Manifest, join, read_manifest
from rankwise.planning import as_lengths
from rankwise.planning.groups import Groups, as_groups

_SECONDS_BEFORE_BAR = 0.5


def run_plan(arguments: argparse.Namespace) -> None:
    """Print the report. Raises ValueError if no budget can be planned, after printing what is known."""
    try:
        all_options = plan_options(arguments)
    except ValueError as error:
        raise ValueError(with_flags(error)) from None
    if arguments.plot is not None:
        check_plot(arguments.plot)
    manifests = _read(arguments.files, arguments.column, arguments.groups or ())
    lengths = as_lengths(join(manifests))
    if arguments.cost is not None:
        arguments.cost.name_columns(manifests[0].columns)
    groups = _groups_of(arguments, manifests)
    group_numbers = None if groups is None else groups.numbers
    mix = mix_of(arguments, manifests)

    first: Comparison | None = None  # of the first budget that works
    budgets: list[Summary] = []
    for options in all_options:
        try:
            comparison = compare(lengths, group_numbers, mix, options, ranks=arguments.ranks, seed=arguments.seed)
        except ValueError as error:
            budgets.append({"max_tokens": plain(options.max_tokens), "error": with_flags(error)})
        else:
            budgets.append(budget_summary(lengths, groups, comparison))
            first = first or comparison
    working = [budget for budget in budgets if "error" not in budget]
    summary = {
        **data_summary(manifests, lengths, all_options[0]),
        "ranks": arguments.ranks,
        "given_batch_size": arguments.batch_size,
        "cost": None if arguments.cost is None else arguments.cost.text,
        **(working[0] if working else {}),
        "budgets": budgets,
    }
    if mix is not None and first is not None:
        summary["mix"] = mix_summary(mix, first.ours.plan)
    if groups is not None and first is not None:
        summary["groups"] = groups_summary(groups, first.ours.plan)

    if not arguments.json:
        print(render(summary, arguments.oversize), flush=True)
    if first is None:
        raise ValueError(budgets[-1]["error"])
    if arguments.json:
        print(json.dumps(summary, indent=2), flush=True)
    if arguments.plot is not None:
        draw(arguments.plot, summary, lengths, first)


def _groups_of(arguments: argparse.Namespace, manifests: Sequence[Manifest]) -> Groups | None:
    """Each label is a tuple of texts: the file's name if that is asked for, and then the named columns."""
    if not arguments.groups and not arguments.group_by_file:
        return None
    labels: list[tuple[str, ...]] = []
    for manifest in manifests:
        own = manifest.groups or [()] * len(manifest.lengths)
        labels += [(manifest.path, *label) for label in own] if arguments.group_by_file else own
    return as_groups(labels)


def _read(paths: Sequence[str], column: Sequence[str] | None, group_by: Sequence[str]) -> list[Manifest]:
    size = sum(map(os.path.getsize, paths))  # also finds a mistyped last name before the first file is read
    if not sys.stderr.isatty():
        return [read_manifest(path, column, group_by=group_by) for path in paths]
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
        return [read_manifest(path, column, bar.update, group_by) for path in paths]
