"""Exact, low-waste batching of variable-length data, and process groups by ring id.

Names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankwise.api import *  # noqa: F403

_WITHOUT_TORCH = {"Buckets": "planning", "FixedShapes": "planning", "read_lengths": "lengths.manifests"}


def __getattr__(name: str) -> Any:
    if name == "__all__" or not (name.startswith("_") or find_spec(f"rankwise.{name}")):
        module = import_module(f"rankwise.{_WITHOUT_TORCH.get(name, 'api')}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module 'rankwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
