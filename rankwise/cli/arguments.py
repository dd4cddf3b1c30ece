"""The command line, and the planner's options from it."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NoReturn

from rankwise.cli.formula import Formula
from rankwise.cli.terminal import printable
from rankwise.planning import Buckets, FixedShapes, PlanOptions
from rankwise.planning.options import ORDERS, OVERSIZE

_MOST_RANKS = 1_000_000
_MOST_DRAWS = 100_000_000
_SAME_NAMES = (
    "batch_size",
    "step_tokens",
    "cost",
    "sync_groups",
    "order",
    "shuffle",
    "packed",
    "quadratic_length",
    "max_batch_size",
    "oversize",
    "costliest_first",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee '{self.prog} --help'.\n")


class _Values(argparse.Action):
    """Takes several values, and gives back the files that follow them, as in `--max-tokens 200 a.csv`."""

    def __init__(self, each: Callable[[str], list[Any]], **options: Any) -> None:
        super().__init__(nargs="+", **options)
        self._each = each

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        count = 1 + len(list(takewhile(lambda text: not _is_file(text), values[1:])))
        taken = list(getattr(namespace, self.dest) or [])
        try:
            for text in values[:count]:
                taken += self._each(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(namespace, self.dest, taken)
        namespace.files = [*(namespace.files or []), *values[count:]]


def _is_file(text: str) -> bool:
    return os.path.isfile(text) and not text.isdecimal()


def _above_zero(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if 1e-9 <= value <= 1e15 or value == math.inf:  # costs must not overflow
        return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero (1e-9 to 1e15)")


def _weight(text: str) -> float:
    if re.fullmatch(r"0+(\.0*)?", text):
        return 0.0
    return _above_zero(text)


def _whole(least: int, most: int = 2**40) -> Callable[[str], int]:
    def convert(text: str) -> int:
        digits = text.replace("_", "")
        if re.fullmatch(r"\d{1,20}", digits) and least <= int(digits) <= most:
            return int(digits)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")

    return convert


def _listed(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [convert(part) for part in text.split(",")]


def _budget(text: str) -> float | tuple[float, ...]:
    """One number, or one for each column as A:B."""
    sides = tuple(map(_above_zero, text.split(":")))
    return sides if len(sides) > 1 else sides[0]


def _budgets(text: str) -> list[Any]:
    has_thousands_or_decimal_comma = re.fullmatch(r"\d{1,3}(,\d{3})+|\d+,\d", text)
    if has_thousands_or_decimal_comma:
        raise argparse.ArgumentTypeError(
            f"{text!r} could be one budget or several. Leave out the commas, and put spaces between budgets"
        )
    return _listed(_budget)(text)


def _formula(text: str) -> Formula:
    try:
        return Formula(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The arguments of `rankwise plan`. A mistake exits with status 2."""
    parser = _Parser(prog="rankwise", description="Exact, low-waste batching of variable-length data.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{plan,demo}")
    plan = commands.add_parser(
        "plan",
        help="show what a batch size or a budget will do with your data",
        usage="rankwise plan FILE... (--batch-size B | --max-tokens N [N ...]) [--ranks W] [options]",
        description="Show what a batch size or a budget will do with your data, beside the stock loader.",
    )
    commands.add_parser("demo", help="train a small model with Lightning")
    _add_main_arguments(plan)
    _add_sampler_arguments(plan)
    _add_group_arguments(plan)
    _add_bucket_arguments(plan)
    _add_mix_arguments(plan)
    arguments, rest = parser.parse_known_args(words)
    unknown = [word for word in rest if word.startswith("-")]
    if unknown:
        plan.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.files = [*(arguments.files or []), *rest]
    if not arguments.files:
        plan.error("name at least one FILE of lengths")
    if arguments.batch_size is None and arguments.max_tokens is None:
        plan.error("give --batch-size, the mean number of examples in a batch, or --max-tokens, its budget")
    if arguments.sync_groups and not (arguments.groups or arguments.group_by_file):
        plan.error("--sync-groups has no groups to keep in step. Add --groups or --group-by-file")
    return arguments


def _add_main_arguments(plan: argparse.ArgumentParser) -> None:
    add = plan.add_argument
    formats = ".npy, one number a line, JSON Lines, JSON, CSV, TSV or Parquet, gzipped or not"
    add("files", nargs="*", action="extend", metavar="FILE", help=formats)
    size = "the mean number of examples in a batch; the stock loader gets the same"
    add("--batch-size", type=_whole(1), metavar="B", help=size)
    budget = "a batch's budget in the unit of the lengths; several are compared; A:B is one for each column"
    add("--max-tokens", action=_Values, each=_budgets, metavar="N", help=budget)
    step = "an optimizer step's budget over all ranks (default: one batch for each rank)"
    add("--step-tokens", type=_budget, metavar="N", help=step)
    add(
        "--ranks",
        type=_whole(1, _MOST_RANKS),
        default=1,
        metavar="W",
        help="data-parallel ranks (default: 1)",
    )
    column = "the columns of lengths to read (default: the one obvious column)"
    add("--column", action=_Values, each=lambda name: [name], metavar="NAME", help=column)
    add("--json", action="store_true", help="print the figures as JSON")
    add("--plot", metavar="IMAGE", help="draw the lengths and each rank's cost to a .png, .svg or .pdf")


def _add_sampler_arguments(plan: argparse.ArgumentParser) -> None:
    add = plan.add_argument_group("the sampler's options").add_argument
    add("--order", choices=ORDERS, default=PlanOptions.order, help="how batches make steps (default: %(default)s)")
    add("--seed", type=_whole(0, 2**64 - 1), default=0, metavar="N", help="the global seed (default: 0)")
    add("--no-shuffle", dest="shuffle", action="store_false", help="the same batches in every epoch")
    add("--packed", action="store_true", help="budget the summed length, with no padding")
    add("--quadratic-length", type=_above_zero, metavar="Q", help="a length n costs n + n*n/Q")
    add("--max-batch-size", type=_whole(1), metavar="N", help="the most examples in a batch")
    oversize = "what becomes of an example over the budget (default: %(default)s)"
    add("--oversize", choices=OVERSIZE, default=PlanOptions.oversize, help=oversize)
    add("--costliest-first", action="store_true", help="start the epoch with its costliest batches")


def _add_group_arguments(plan: argparse.ArgumentParser) -> None:
    add = plan.add_argument_group("groups and costs").add_argument
    groups = "a batch holds only examples that agree in these columns"
    add("--groups", action=_Values, each=lambda name: [name], metavar="NAME", help=groups)
    add("--group-by-file", action="store_true", help="a batch holds examples of one file")
    add("--sync-groups", action="store_true", help="all ranks hold the same group at the same time")
    cost = "the cost of a batch's row, such as 'frames * labels' or 'a^2'; a, b, c are the columns in order"
    add("--cost", type=_formula, metavar="FORMULA", help=cost)


def _add_bucket_arguments(plan: argparse.ArgumentParser) -> None:
    count = _whole(1)
    add = plan.add_argument_group("buckets set by hand").add_argument
    add(
        "--bucket-edges",
        action=_Values,
        each=_listed(_above_zero),
        metavar="L",
        help="longest lengths, rising",
    )
    sizes = "one for each bucket, or the longest bucket's"
    add("--bucket-batch-size", action=_Values, each=_listed(count), metavar="N", help=sizes)
    add("--bucket-repeats", action=_Values, each=_listed(count), metavar="N", help="one for each bucket")

    add = plan.add_argument_group("fixed shapes").add_argument
    add("--fixed-shapes", type=count, metavar="K", help="at most K (batch size, padded length) shapes")
    add("--length-multiple", type=count, metavar="N", help="padded lengths are multiples of N")
    add("--batch-multiple", type=count, metavar="N", help="batch sizes are multiples of N")


def _add_mix_arguments(plan: argparse.ArgumentParser) -> None:
    add = plan.add_argument_group("a mix of the files").add_argument
    add("--weights", action=_Values, each=_listed(_weight), metavar="W", help="one for each file, in their order")
    add("--temperature", type=_above_zero, metavar="T", help="raises the weights, or else the sizes, to the power 1/T")
    add("--share-of", choices=("examples", "length"), help="what the shares are of (default: examples)")
    add(
        "--epoch-size", type=_whole(1, _MOST_DRAWS), metavar="N", help="examples an epoch (default: those of all files)"
    )


def plan_options(arguments: argparse.Namespace) -> list[PlanOptions]:
    """The planner's options for each budget."""
    shared = {name: getattr(arguments, name) for name in _SAME_NAMES}
    return [PlanOptions(budget, buckets=_buckets(arguments), **shared) for budget in arguments.max_tokens or [None]]


def _buckets(arguments: argparse.Namespace) -> Buckets | FixedShapes | None:
    edges = arguments.bucket_edges
    sizes = arguments.bucket_batch_size
    repeats = arguments.bucket_repeats
    shapes = arguments.fixed_shapes
    if edges and shapes:
        raise ValueError("--fixed-shapes chooses its own edges. Leave out either it or --bucket-edges.")
    if (sizes or repeats) and not edges:
        raise ValueError("--bucket-batch-size and --bucket-repeats describe buckets. Add --bucket-edges.")
    if (arguments.length_multiple or arguments.batch_multiple) and not shapes:
        raise ValueError("--length-multiple and --batch-multiple describe shapes. Add --fixed-shapes.")
    if sizes and len(sizes) not in (1, len(edges)):
        raise ValueError(f"--bucket-batch-size has {len(sizes)} for {len(edges)} buckets. Give one, or one for each.")
    if edges:
        is_one_size = sizes and len(sizes) == 1
        return Buckets(edges, batch_size=sizes[0] if is_one_size else sizes, repeats=repeats)
    if shapes:
        return FixedShapes(shapes, arguments.length_multiple or 1, arguments.batch_multiple or 1)
    return None


def with_flags(error: ValueError) -> str:
    """The planner's message, with its Python options spelled as this command's."""

    def as_flag(match: re.Match[str]) -> str:
        name, assignment = match.groups()
        flag = "--" + name.replace("_", "-")
        return f"{flag} " if assignment == "=" else flag

    sizes = "max_tokens|step_tokens|max_batch_size|batch_size|batch_multiple|length_multiple"
    message = str(error).replace("Buckets(batch_size=...)", "--bucket-batch-size")
    return re.sub(rf"(^cost|\b(?:{sizes}|quadratic_length|oversize|packed))\b(=True|=)?", as_flag, message)
