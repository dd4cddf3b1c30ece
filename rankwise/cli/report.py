"""The summary as text."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rankwise.cli.summary import Summary
from rankwise.cli.terminal import printable

_LISTED_FILES = 5
_LISTED_GROUPS = 10
_LONGEST_LABEL = 40


def render(summary: Summary, oversize: str) -> str:
    """The whole report, with users' control characters spelled out."""
    paragraphs = [_files(summary), _spread(summary)]
    if "mix" in summary:
        paragraphs.append(_mix(summary))
    if "groups" in summary:
        paragraphs.append(_groups(summary["groups"]))
    if any("error" not in budget for budget in summary["budgets"]):
        table = _one_budget(summary) if len(summary["budgets"]) == 1 else _several_budgets(summary)
        paragraphs += [table, _notes(summary, oversize)]
    paragraphs.append(_outliers(summary))
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs)


def number(value: Any) -> str:
    """A figure for reading, or one for each side as A:B."""
    if isinstance(value, (list, tuple)):
        return ":".join(map(number, value))
    return f"{value:,.0f}" if value >= 1000 else f"{value:.5g}"


def counted(count: int, noun: str) -> str:
    """As in "1 rank" and "8 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sizing(summary: Summary) -> str:
    """What sizes the batches, as in "batch size 8, budget 4,096"."""
    given = {"batch size": summary["given_batch_size"], "budget": summary["max_tokens"]}
    return ", ".join(f"{name} {number(value)}" for name, value in given.items() if value is not None)


def column_label(file: Summary, side: int) -> str:
    """The column that a side's lengths were read from, with its unit if that is known."""
    name = file["columns"][side]
    unit = file["units"][side]
    is_position = name.replace(" - ", "").isdecimal()
    label = f"column {name}" if is_position else f"column '{name}'"
    return f"{label} in {unit}" if unit else label


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is aligned left and the others right."""
    rows = [list(map(printable, row)) for row in rows]  # now, as it changes their widths
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        lines.append("   ".join(cells).rstrip())
    return lines


def _files(summary: Summary) -> list[str]:
    files = summary["files"]
    lines = []
    for file in files[:_LISTED_FILES]:
        columns = " and ".join(column_label(file, side) for side in range(len(file["columns"])))
        lines.append(f"{file['path']}: {counted(file['examples'], 'example')}, {columns}")
    if len(files) > 1:
        unlisted = len(files) - _LISTED_FILES
        more = f"... and {unlisted:,} more; " if unlisted > 0 else ""
        lines.append(f"{more}{counted(summary['examples'], 'example')} in {len(files):,} files")
    return lines


def _spread(summary: Summary) -> list[str]:
    spread = summary["lengths"]
    columns = summary["files"][0]["columns"]
    rows = [["", *spread, "total"]]
    if len(columns) == 1:
        rows.append(["length", *map(number, spread.values()), number(summary["total_length"])])
    else:
        for side, name in enumerate(columns):
            total = spread["mean"][side] * summary["examples"]
            rows.append([name, *(number(pair[side]) for pair in spread.values()), number(total)])
    return _table(rows)


def _mix(summary: Summary) -> list[str]:
    rows = [["an epoch of the mix", "examples", "share", "share of length", "passes"]]
    for file, part in zip(summary["files"], summary["mix"], strict=True):
        shares = f"{part['share_of_examples']:.1%}", f"{part['share_of_length']:.1%}"
        rows.append([file["path"], number(part["examples"]), *shares, f"{part['passes']:.3g}"])
    return _table(rows)


def _groups(groups: Sequence[Summary]) -> list[str]:
    figures = ("examples", "batches", "fillers")
    rows = [[counted(len(groups), "group"), *figures]]
    for group in groups[:_LISTED_GROUPS]:
        label = ", ".join(text or "(none)" for text in group["label"])
        if len(label) > _LONGEST_LABEL:
            label = f"{label[: _LONGEST_LABEL // 2]}...{label[-_LONGEST_LABEL // 2 :]}"  # paths differ at the end
        rows.append([label, *(f"{group[figure]:,}" for figure in figures)])
    if rest := groups[_LISTED_GROUPS:]:
        rows.append([f"and {len(rest):,} more", *(f"{sum(group[figure] for group in rest):,}" for figure in figures)])
    return _table(rows)


def _accumulates(summary: Summary) -> bool:
    """Whether a step may take several batches of each rank."""
    return summary["step_tokens"] is not None or None not in (summary["given_batch_size"], summary["max_tokens"])


def _epoch_cells(epoch: Summary, *, accumulates: bool) -> dict[str, str]:
    largest = epoch["largest_batch"]
    cells = {"steps an epoch": number(epoch["optimizer_steps"])}
    if accumulates:
        cells["accumulation"] = number(epoch["accumulation"])
    return cells | {
        "batch size (min / median / max)": " / ".join(map(number, epoch["batch_size"].values())),
        "largest batch": f"{number(largest['cost'])} in {counted(largest['examples'], 'example')}",
        "padding": f"{epoch['padding']:.1%}",
        "waiting": f"{epoch['waiting']:.1%}",
        "waste": f"{epoch['waste']:.1%}",
        "skew": f"{epoch['skew']:.2f}",
    }


def _one_budget(summary: Summary) -> list[str]:
    accumulates = _accumulates(summary)
    ours = _epoch_cells(summary, accumulates=accumulates)
    stock = _epoch_cells(summary["stock"], accumulates=accumulates)
    if "groups" in summary:
        for cells, epoch in ((ours, summary), (stock, summary["stock"])):
            cells["batches that mix groups"] = f"{epoch['mixed_batches']:,} of {epoch['steps'] * summary['ranks']:,}"
    title = f"{sizing(summary)} on {counted(summary['ranks'], 'rank')}"
    return _table([[title, "rankwise", "stock"], *([name, ours[name], stock[name]] for name in ours)])


def _comparison_cells(budget: Summary, *, accumulates: bool) -> dict[str, str]:
    cells = _epoch_cells(budget, accumulates=accumulates)
    stock = _epoch_cells(budget["stock"], accumulates=accumulates)
    cells["largest batch"] = number(budget["largest_batch"]["cost"])
    cells |= {"stock steps": stock["steps an epoch"], "stock waste": stock["waste"]}
    shorter = {"steps an epoch": "steps", "batch size (min / median / max)": "batch size", "largest batch": "largest"}
    return {shorter.get(name, name): cell for name, cell in cells.items()}


def _several_budgets(summary: Summary) -> list[str]:
    cells_of = partial(_comparison_cells, accumulates=_accumulates(summary))
    headings = list(cells_of(summary))  # the summary also holds the first budget that works
    rows = [["budget", *headings]]
    for budget in summary["budgets"]:
        cells = ["-"] * len(headings) if "error" in budget else list(cells_of(budget).values())
        rows.append([number(budget["max_tokens"]), *cells])
    return [f"On {counted(summary['ranks'], 'rank')}; batch sizes are min / median / max.", *_table(rows)]


def _notes(summary: Summary, oversize: str) -> list[str]:
    stock_size = "the largest fixed batch size that the budget allows"
    if summary["given_batch_size"] is not None:
        stock_size = f"batches of {summary['given_batch_size']:,}"
    lines = [f"Stock is DistributedSampler with {stock_size}."]
    if summary["cost"] is not None:
        lines.append(f"Budgets, the largest batch and waste are in the unit of the cost, {summary['cost']}.")
    if summary["step_tokens"] is not None:
        size = number(summary["step_tokens"])
        lines.append(f"A step holds up to {size} over all ranks. Stock accumulates to steps of about the same size.")
    for budget in summary["budgets"]:
        notes = [budget["error"]] if "error" in budget else []
        if budget.get("over_budget"):
            fate = "left out" if oversize == "drop" else "batched alone, over the budget"
            notes.append(f"{counted(budget['over_budget'], 'example')} too long and {fate}.")
        if budget.get("fillers"):
            fillers = counted(budget["fillers"], "filler")
            notes.append(f"too few batches for the ranks; {fillers} of one example added.")
        subject = sizing(summary | budget).capitalize()
        lines += [f"{subject}: {note}" for note in notes]
    return lines


def _as_typed(budget: Any) -> str:
    """A budget in full, as --max-tokens takes it."""
    return ":".join(map(str, budget)) if isinstance(budget, list) else str(budget)


def _outliers(summary: Summary) -> list[str]:
    outliers = summary["outliers"]
    least = _as_typed(summary["least_budget"])
    if not outliers["count"]:
        return [f"No outliers. The least budget that holds every example is {least}."]
    lines = [
        f"{counted(outliers['count'], 'outlier')}: the least budget that holds every example is "
        f"{least}; {_as_typed(outliers['least_budget_without'])} would hold the rest."
    ]
    has_several_files = len(summary["files"]) > 1
    for outlier in outliers["longest"]:
        place = f" (index {outlier['index_in_file']} of {outlier['path']})" if has_several_files else ""
        lines.append(f"  index {outlier['index']}{place}: length {number(outlier['length'])}")
    unlisted = outliers["count"] - len(outliers["longest"])
    if unlisted:
        lines.append(f"  and {unlisted:,} more")
    return lines
