"""Environment variables that are set for a while and then put back."""

import os
from collections.abc import Mapping


class Variables:
    """Sets the variables at once; `restore`, or the end of a `with` block, undoes it."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._before = {name: os.environ.get(name) for name in values}
        os.environ.update(values)

    def restore(self) -> None:
        while self._before:
            name, value = self._before.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def __enter__(self) -> "Variables":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()
