"""Fingerprints, by which ranks and checkpoints compare everything that an example or another value holds."""

import dataclasses
import gc
import io
import pickle
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from types import FunctionType
from typing import Any

import msgspec
import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from rankwise.sources.holding import Tokens

FINGERPRINTS = 1 << 62  # how many there are; a checkpoint can hold any of them as a plain integer

_LOCATION_FIELDS = frozenset({"__url__", "__local_path__"})  # where webdataset found an example
_HOLDS_ACCIDENTS = frozenset({dict, set, frozenset})
_OWN_STORAGE = ("__slots__", "__getstate__", "__reduce__", "__reduce_ex__")  # by which a class keeps other things
_PLAIN_TYPES = (int, float, str, bytes, list, tuple, np.ndarray, torch.Tensor, Tokens)


def describe(value: Any) -> tuple[int, int]:
    """A fingerprint of everything that any value holds, and about how many bytes that is."""
    data = _pickled(_without_accidents(value))
    return xxh3_64_intdigest(data) % FINGERPRINTS, len(data)


def describe_example(example: Any) -> tuple[int, int]:
    """Like `describe`, with other fingerprints, and several times as fast for what examples are usually made of.

    Of a dataclass inside the example it sees the declared fields, and of an attrs class the public ones.
    """
    kind: Any = type(example)
    try:
        data = _encode(_essence_of(kind)(example))
    except Exception:  # as for one that holds itself, or a number of over 64 bits
        return describe(example)
    return xxh3_64_intdigest(data) % FINGERPRINTS, len(data)


@lru_cache(maxsize=64)
def _essence_of(kind: Any) -> Callable[[Any], Any]:
    """The function that gives what is to be encoded of an example of this type."""
    is_named_tuple = issubclass(kind, tuple) and not kind.__dictoffset__
    if kind in _PLAIN_TYPES or is_named_tuple:
        return lambda example: example
    if kind is dict:
        return _without_accidents
    if _is_plain_dataclass(kind):
        return _attributes_of(kind)
    return lambda example: _pickled(_without_accidents(example))


def _is_plain_dataclass(kind: type) -> bool:
    """Whether an instance is all in its attributes, of which there are several."""
    if not dataclasses.is_dataclass(kind) or len(dataclasses.fields(kind)) < 2 or issubclass(kind, (dict, list)):
        return False
    return not any(vars(base).get(name) for base in kind.__mro__[:-1] for name in _OWN_STORAGE)


def _attributes_of(kind: Any) -> Callable[[Any], Any]:
    """The function that gives a dataclass's fields, and any other attributes that an instance has been given."""
    names = [field.name for field in dataclasses.fields(kind)]
    fields_of = attrgetter(*names)
    referents = len(names) + 1  # of an instance that has only its fields and its class

    def attributes(example: Any) -> Any:
        # Asked first because `vars` makes a dict, which an example that the user keeps would carry from then on.
        if len(gc.get_referents(example)) == referents:
            return fields_of(example)
        others = {name: value for name, value in vars(example).items() if name not in names}
        return (fields_of(example), others) if others else fields_of(example)

    return attributes


def _as_encodable(value: Any) -> Any:
    """Stands for a part of an example that msgspec does not know."""
    if type(value) is torch.Tensor and value.layout == torch.strided and value.dtype != torch.bfloat16:
        value = value.numpy(force=True)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf" and not np.ma.isMA(value):
        return value.dtype.str, value.shape, value.tobytes()
    return _pickled(value)


_encode = msgspec.msgpack.Encoder(enc_hook=_as_encodable).encode


def _without_accidents(value: Any) -> Any:
    """Leaves out what differs between processes and machines: the order of a set, and where a file was mounted."""
    if type(value) is dict:
        if _LOCATION_FIELDS.isdisjoint(value) and _HOLDS_ACCIDENTS.isdisjoint(map(type, value.values())):
            return value
        return {name: _without_accidents(field) for name, field in value.items() if name not in _LOCATION_FIELDS}
    if isinstance(value, (set, frozenset)):
        return sorted(map(describe, value))
    return value


def _pickled(value: Any) -> bytes:
    """Equal contents give equal bytes in any process. Checkpoints of format version 2 hold fingerprints of these."""
    try:
        return _Describing.bytes_of(value, has_cycles=False)
    except (ValueError, RecursionError):
        return _Describing.bytes_of(value, has_cycles=True)


class _Describing(pickle.Pickler):
    """Writes what a value holds, in a form that cannot be read back."""

    @classmethod
    def bytes_of(cls, value: Any, *, has_cycles: bool) -> bytes:
        file = io.BytesIO()
        pickler = cls(file, pickle.HIGHEST_PROTOCOL)
        pickler.fast = not has_cycles  # else the bytes would depend on which equal strings are one object
        pickler.dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, (type, FunctionType)):
            # A stand-in must be callable where the value was, and a local class or a lambda cannot be pickled.
            return tuple, (value.__qualname__,)
        if isinstance(value, torch.Tensor):  # torch would write the address of its storage
            dense = value.detach().to_dense().cpu().resolve_conj().contiguous()
            elements = pickle.PickleBuffer(dense.reshape(-1).view(torch.uint8).numpy().data)
            return tuple, (str(value.dtype), tuple(value.shape), elements)
        try:
            reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # an open file or the like, which says nothing of the example
            return tuple, (type(value).__qualname__,)
        if isinstance(reduced, str):
            return tuple, (reduced,)
        _, arguments, *rest = reduced
        return tuple, arguments[1:] if arguments and arguments[0] is type(value) else arguments, *rest
