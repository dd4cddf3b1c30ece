"""Follows docs/tutorial.md: saves its script, makes its changes and runs its commands, on real ranks."""

import contextlib
import io
import re
import sys
from pathlib import Path

import pytest

from tests.ranks import run_ranks

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def _python(script, arguments, folder):
    sys.argv = arguments
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {"__name__": "__main__"})
    return output.getvalue()


def with_change(script, diff):
    """A change is one line of the script, and the lines that are added after it."""
    context, *added = (line[1:] for line in diff.splitlines())
    assert script.count(context) == 1
    return script.replace(context, "\n".join([context, *added]))


@pytest.mark.slow
def test_each_run_ends_as_the_page_says(tmp_path):
    outputs = []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if kind == "python":
            script = block
        elif kind == "diff":
            script = with_change(script, block)
        for command in block.splitlines() if kind == "console" else ():
            world = 1 if "--devices 1" in command else 2
            outputs.append(run_ranks(_python, world, script, command.split()[1:], tmp_path, init=False, timeout=300)[0])

    steps, losses = zip(
        *(re.search(r"(\d+) steps, held-out loss (\S+),", text).groups() for text in outputs), strict=True
    )
    stock, ours, _, resumed, _ = map(float, losses)
    assert steps == ("57", "57", "20", "57", "57")
    assert ours == pytest.approx(stock, abs=0.1)
    assert resumed == pytest.approx(ours, abs=0.011)
    assert [text.count("rankwise: kept") for text in outputs] == [0, 1, 1, 1, 1]
