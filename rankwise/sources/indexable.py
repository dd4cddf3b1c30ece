"""Checks that a dataset can really be read by index. Having `__getitem__` and `__len__` does not show that."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset

from rankwise.sources.mix import Mix


def check_indexable(dataset: Any, *, name: str = "The dataset", is_wrapped: bool = False) -> None:
    """Raises for a stream, also inside a wrapper. `is_wrapped` says that the loader does not read `dataset` itself."""
    kind = type(dataset).__name__
    if isinstance(dataset, (IterableDataset, Iterator)) or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"{name}, a {kind}, cannot be read by index. Use StreamBucketLoader for it.")
    if _is_lazy(dataset):
        raise TypeError(
            f"{name} is a lazy {kind}, which finds an index by reading from its start. That takes quadratic time, and "
            "loses examples if it shuffles. Use StreamBucketLoader for it, or call .to_eager()."
        )
    if isinstance(dataset, Mix) and is_wrapped:
        raise TypeError(f"{name} is a Mix, and reading it so would ignore its weights. Give the loader the mix itself.")
    for part in _wrapped_by(dataset):
        check_indexable(part, name=f"The data inside a {kind}", is_wrapped=True)


def check_one_length_each(dataset: Any, lengths: int, *, name: str = "The dataset") -> None:
    """Raises if a dataset that knows its size has not as many examples as there are lengths."""
    if hasattr(dataset, "__len__") and len(dataset) != lengths:
        raise ValueError(
            f"{name} has {len(dataset)} examples but lengths has {lengths}, so index {min(len(dataset), lengths)} "
            "has no match. Give one length for each example, in dataset order, after any filtering or splitting."
        )


def _is_lazy(dataset: Any) -> bool:
    """Lhotse's manifests say so themselves."""
    return getattr(dataset, "is_lazy", False) is True


def _wrapped_by(dataset: Any) -> list[Any]:
    """The datasets to which this one passes its indices on, as far as that can be told."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, (ConcatDataset, StackDataset)):
        parts: Any = dataset.datasets
        return list(parts.values() if isinstance(parts, Mapping) else parts)
    # A user's class that both counts and indexes an attribute wraps it. It may hold a stream for other uses, as noise.
    names = _names_used_by(dataset, "__len__") & _names_used_by(dataset, "__getitem__")
    held = [part for name, part in getattr(dataset, "__dict__", {}).items() if name in names]
    return [part for part in held if _is_lazy(part) or isinstance(part, Mix)]


def _names_used_by(dataset: Any, method: str) -> set[str]:
    code = getattr(getattr(type(dataset), method, None), "__code__", None)
    return set() if code is None else set(code.co_names)
