"""The figures as text."""

from collections.abc import Sequence
from typing import Any

from rankwise.cli.figures import Figures
from rankwise.cli.terminal import printable

_LISTED_FILES = 5


def number(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return ":".join(map(number, value))
    return f"{value:,.0f}" if value >= 1000 else f"{value:.5g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def column_label(file: Figures, side: int) -> str:
    name, unit = file["columns"][side], file["units"][side]
    shown = name if name.replace(" - ", "").isdecimal() else f"'{name}'"
    return f"column {shown}" + (f" in {unit}" if unit else "")


def render(figures: Figures, oversize: str) -> str:
    budgets = [one for one in figures["budgets"] if "error" not in one]
    parts = [_files(figures), _spread(figures)]
    if budgets:
        parts.append(_one_budget(figures) if len(figures["budgets"]) == 1 else _comparison(figures))
        parts.append(_notes(figures, oversize))
    parts.append(_outliers(figures))
    return "\n\n".join("\n".join(map(printable, part)) for part in parts if part)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def _files(figures: Figures) -> list[str]:
    files = figures["files"]
    lines = [
        f"{file['path']}: {counted(file['examples'], 'example')}, "
        + " and ".join(column_label(file, side) for side in range(len(file["columns"])))
        for file in files[:_LISTED_FILES]
    ]
    if len(files) > 1:
        more = f"... and {len(files) - _LISTED_FILES:,} more; " if len(files) > _LISTED_FILES else ""
        lines.append(f"{more}{counted(figures['examples'], 'example')} in {len(files):,} files")
    return lines


def _spread(figures: Figures) -> list[str]:
    spread, columns = figures["lengths"], figures["files"][0]["columns"]
    if len(columns) == 1:
        rows = [["length", *map(number, spread.values()), number(figures["total_length"])]]
    else:
        rows = [
            [
                name,
                *(number(pair[side]) for pair in spread.values()),
                number(spread["mean"][side] * figures["examples"]),
            ]
            for side, name in enumerate(columns)
        ]
    return _table([["", *spread, "total"], *rows])


def _usage(usage: Figures) -> dict[str, str]:
    sizes, largest = usage["batch_size"], usage["largest_batch"]
    return {
        "steps an epoch": number(usage["steps"]),
        "batch size (min / median / max)": " / ".join(map(number, sizes.values())),
        "largest batch": f"{number(largest['cost'])} in {counted(largest['examples'], 'example')}",
        **{name: f"{usage[name]:.1%}" for name in ("padding", "waiting", "waste")},
    }


def _one_budget(figures: Figures) -> list[str]:
    ours, stock = _usage(figures), _usage(figures["stock"])
    title = f"budget {number(figures['max_tokens'])} on {counted(figures['ranks'], 'rank')}"
    return _table([[title, "rankwise", "stock"], *([name, ours[name], stock[name]] for name in ours)])


def _comparison(figures: Figures) -> list[str]:
    rows = [
        [
            "budget",
            "steps",
            "batch size",
            "largest",
            "padding",
            "waiting",
            "waste",
            "stock steps",
            "stock waste",
        ]
    ]
    for one in figures["budgets"]:
        cells = ["-"] * (len(rows[0]) - 1)
        if "error" not in one:
            steps, sizes, _, *shares = _usage(one).values()
            stock = _usage(one["stock"])
            cells = [steps, sizes, number(one["largest_batch"]["cost"]), *shares]
            cells += [stock["steps an epoch"], stock["waste"]]
        rows.append([number(one["max_tokens"]), *cells])
    return [f"On {counted(figures['ranks'], 'rank')}; batch sizes are min / median / max.", *_table(rows)]


def _notes(figures: Figures, oversize: str) -> list[str]:
    lines = ["Stock is DistributedSampler with the largest fixed batch size that the budget allows."]
    for one in figures["budgets"]:
        notes = [one["error"]] if "error" in one else []
        if one.get("over_budget"):
            fate = "left out" if oversize == "drop" else "batched alone, over the budget"
            notes.append(f"{counted(one['over_budget'], 'example')} too long and {fate}.")
        if one.get("fillers"):
            notes.append(f"too few batches for the ranks; {counted(one['fillers'], 'filler')} of one example added.")
        lines += [f"Budget {number(one['max_tokens'])}: {note}" for note in notes]
    return lines


def _outliers(figures: Figures) -> list[str]:
    outliers = figures["outliers"]
    least, without = (  # in full, so that they can be typed as --max-tokens
        ":".join(map(str, budget)) if isinstance(budget, list) else budget
        for budget in (figures["least_budget"], outliers["least_budget_without"])
    )
    if not outliers["count"]:
        return [f"No outliers. The least budget that holds every example is {least}."]
    lines = [
        f"{counted(outliers['count'], 'outlier')}: the least budget that holds every example is "
        f"{least}; {without} would hold the rest."
    ]
    for one in outliers["longest"]:
        place = f" (index {one['index_in_file']} of {one['path']})" if len(figures["files"]) > 1 else ""
        lines.append(f"  index {one['index']}{place}: length {number(one['length'])}")
    if more := outliers["count"] - len(outliers["longest"]):
        lines.append(f"  and {more:,} more")
    return lines
