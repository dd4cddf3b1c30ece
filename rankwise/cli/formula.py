"""The arithmetic that `--cost` takes. It is parsed and worked out here, and never run as code."""

import ast
from collections.abc import Mapping, Sequence
from string import ascii_lowercase

import numpy as np

from rankwise.lengths.manifests.columns import same_name
from rankwise.planning.arrays import Floats

_LONGEST = 200  # characters, which also bounds how deep it nests
_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}


class Formula:
    """A `cost` made of numbers, columns, brackets and + - * / ^. Call `name_columns` before using it.

    Example:
        >>> cost = Formula("frames * (b + 1)")
        >>> cost.name_columns(["frames", "labels"])
        >>> cost(np.array([10.0]), np.array([2.0])).tolist()
        [30.0]
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        if len(self.text) > _LONGEST:
            raise ValueError(f"it has {len(self.text)} characters. Give at most {_LONGEST}.")
        try:
            self._tree = ast.parse(self.text.replace("^", "**"), mode="eval").body
            names = [node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)]
            _value(self._tree, dict.fromkeys(names, np.ones(1)))
        except (SyntaxError, ValueError):
            raise ValueError(
                f"{self.text!r} is not plain arithmetic. Use numbers, the columns' names, brackets and "
                "+ - * / ^, as in 'frames * (labels + 1)'."
            ) from None
        if not names:
            raise ValueError(f"{self.text!r} names no column, so lengths would not matter. Try 'a^2'.")
        self._sides = dict.fromkeys(names, 0)

    def name_columns(self, columns: Sequence[str]) -> None:
        """Matches each name to a column: by its own name, or else as a, b, c in their order."""
        letters = list(ascii_lowercase[: len(columns)])
        for name in self._sides:
            matches = [side for side, column in enumerate(columns) if same_name(column, name)]
            if not matches and name not in letters:
                raise ValueError(
                    f"--cost names {name!r}, but the lengths were read from {', '.join(map(repr, columns))}. Call "
                    f"those by their names or {', '.join(letters)}, or read others with --column."
                )
            self._sides[name] = matches[0] if matches else letters.index(name)

    def __call__(self, *lengths: Floats) -> Floats:
        return _value(self._tree, {name: lengths[side] for name, side in self._sides.items()})


def _value(node: ast.expr, columns: Mapping[str, Floats]) -> Floats:
    if isinstance(node, ast.Name):
        return columns[node.id]
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return np.array(node.value, dtype=np.float64)  # a power of Python's integers could take hours
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        with np.errstate(all="ignore"):  # the planner refuses a cost that is not finite
            return _OPERATORS[type(node.op)](_value(node.left, columns), _value(node.right, columns))
    raise ValueError("not arithmetic")
