"""Keeps users' text harmless on its way to a terminal or a plot."""

import sys


def printable(text: str) -> str:
    """Spell out control characters, so that a file or column name cannot move the cursor."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def complain(problem: object) -> int:
    """Print an error and return the exit status for it."""
    print(f"rankwise: {printable(str(problem))}", file=sys.stderr)
    return 2
