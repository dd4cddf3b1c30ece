"""What an example holds: its fingerprint, its size, and the bytes in which it travels between processes."""

import io
import pickle
from types import FunctionType
from typing import Any, NamedTuple

import torch
import xxhash

from rankwise.sources.streams.libraries import LOCATION_FIELDS

FINGERPRINTS = 1 << 62  # how many there are; a checkpoint can hold any of them as a plain integer

_NUMPY_TYPES = (
    torch.float64, torch.float32, torch.float16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8,
    torch.bool,
)  # fmt: skip


class Packed(NamedTuple):
    """A pickled example. Sent as they are, a buffer's tensors would each hold a file descriptor open."""

    data: bytes


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends a tensor's own elements, not all that it is a view of. Through numpy is several times quicker."""
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
            return NotImplemented
        if value.dtype in _NUMPY_TYPES and not value.requires_grad:
            return torch.from_numpy, (value.numpy(force=True),)
        return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def pack(example: Any) -> Packed:
    """The example in a form that can go to another process. One that is packed already stays as it is."""
    if isinstance(example, Packed):
        return example
    with io.BytesIO() as file:
        _Packer(file, pickle.HIGHEST_PROTOCOL).dump(example)
        return Packed(file.getvalue())


def unpack(example: Any) -> Any:
    """The inverse of `pack`. An example that is not packed stays as it is."""
    return pickle.loads(example.data) if isinstance(example, Packed) else example


class _Hasher:
    """A file that keeps only the hash and the size of what is written to it."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_64()
        self.size = 0

    def write(self, data: Any) -> None:
        if isinstance(data, pickle.PickleBuffer):
            data = data.raw()
        self.hash.update(data)
        self.size += len(data)


class _Describer(pickle.Pickler):
    """Writes equal contents as equal bytes in any process. Nothing reads them back."""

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


def describe(value: Any) -> tuple[int, int]:
    """A fingerprint of everything that the value holds, and about how many bytes that is."""
    value = _without_accidents(value)
    try:
        return _hashed(value, has_cycles=False)
    except (ValueError, RecursionError):
        return _hashed(value, has_cycles=True)


def _hashed(value: Any, *, has_cycles: bool) -> tuple[int, int]:
    hasher = _Hasher()
    describer = _Describer(hasher, pickle.HIGHEST_PROTOCOL)
    describer.fast = not has_cycles  # else the bytes would depend on which equal strings are one object
    describer.dump(value)
    return hasher.hash.intdigest() % FINGERPRINTS, hasher.size


def _without_accidents(value: Any) -> Any:
    """Leaves out what differs between processes and machines: the order of a set, and where a file was mounted."""
    if type(value) is dict:
        return {name: _without_accidents(field) for name, field in value.items() if name not in LOCATION_FIELDS}
    if isinstance(value, (set, frozenset)):
        return sorted(map(describe, value))
    return value
