"""Exact, low-waste batching of variable-length data, and process groups by ring id.

Names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankwise.api import *  # noqa: F403
    from rankwise.training.loss import TokenMeanLoss  # noqa: F401

_HOMES = {
    # These need no torch.
    "Buckets": "planning",
    "FixedShapes": "planning",
    "Mix": "sources.mix",
    "read_lengths": "lengths.manifests",
    # Each adapter has its own class of this name, so it is not among the names that they share.
    "TokenMeanLoss": "training.loss",
}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*import_module("rankwise.api").__all__, "TokenMeanLoss"]
    is_submodule = name.startswith("_") or find_spec(f"rankwise.{name}")
    if not is_submodule:
        module = import_module(f"rankwise.{_HOMES.get(name, 'api')}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module 'rankwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
