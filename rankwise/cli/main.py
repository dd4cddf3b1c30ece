"""The entry point: runs a subcommand, and turns a user's mistake into one line."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from rankwise.cli.arguments import parse
from rankwise.cli.plan import run_plan
from rankwise.cli.terminal import complain


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 0, or 2 after an error that says what to change."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["demo"]:
        return _run_demo(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell
    try:
        run_plan(parse(words))
    except BrokenPipeError:  # as in `rankwise plan ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.filename is None:
            return complain(error)
        return complain(f"{error.filename}: {error.strerror}. Check the path.")
    except ValueError as error:
        return complain(error)
    except MemoryError:
        return complain("the plan does not fit in memory. Plan a part of the data, or with fewer repeats.")
    except KeyboardInterrupt:
        return 130
    return 0


def _run_demo(words: list[str]) -> int:
    try:
        demo = importlib.import_module("lightning_ext.demo")  # by name: the core depends on no framework
    except ModuleNotFoundError as error:
        return complain(f"the demo trains with Lightning, and {error}")
    return demo.main(words) or 0
