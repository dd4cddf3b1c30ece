"""What an example holds: its fingerprint, its size, and the bytes in which it travels between processes."""

import io
import pickle
from types import FunctionType
from typing import Any, NamedTuple

import torch
import xxhash

FINGERPRINTS = 1 << 62  # how many there are; a checkpoint can hold any of them as a plain integer

_LOCATION_FIELDS = frozenset({"__url__", "__local_path__"})  # where webdataset found an example
_HOLDS_ACCIDENTS = frozenset({dict, set, frozenset})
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


def unpack_all(examples: list[Any]) -> list[Any]:
    """`unpack` for each."""
    return list(map(unpack, examples)) if Packed in set(map(type, examples)) else list(examples)


class _Pieces(list[Any]):
    """A file that keeps what is written to it, with no copy of large values."""

    write = list.append


class _Describing(pickle.Pickler):
    """Writes equal contents as equal bytes in any process. Only those of built-in values can be read back."""

    is_readable = True

    def reducer_override(self, value: Any) -> Any:
        self.is_readable = False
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


class Describer:
    """Describes many values more quickly than `describe` does. It is for one thread."""

    def __init__(self) -> None:
        self._begin(has_cycles=False)

    def describe(self, value: Any) -> tuple[int, int]:
        """A fingerprint of everything that the value holds, and about how many bytes that is."""
        essence = _without_accidents(value) if type(value) in _HOLDS_ACCIDENTS else value
        pieces = self._pieces
        pieces.clear()
        self._pickler.is_readable = essence is value
        try:
            self._pickler.dump(essence)
        except (ValueError, RecursionError):
            self._begin(has_cycles=True)
            pieces = self._pieces
            try:
                self._pickler.dump(essence)
            finally:
                self._begin(has_cycles=False)
        except BaseException:
            self._begin(has_cycles=False)
            raise
        if len(pieces) == 1:
            return xxhash.xxh3_64_intdigest(pieces[0]) % FINGERPRINTS, len(pieces[0])
        hasher, size = xxhash.xxh3_64(), 0
        for piece in pieces:
            data = piece.raw() if isinstance(piece, pickle.PickleBuffer) else piece
            hasher.update(data)
            size += len(data)
        return hasher.intdigest() % FINGERPRINTS, size

    def pack(self, value: Any) -> Packed:
        """As `pack`, for the value that was described last. Its description may serve."""
        return Packed(b"".join(self._pieces)) if self._pieces and self._pickler.is_readable else pack(value)

    def _begin(self, *, has_cycles: bool) -> None:
        self._pieces = _Pieces()
        self._pickler = _Describing(self._pieces, pickle.HIGHEST_PROTOCOL)
        self._pickler.fast = not has_cycles  # else the bytes would depend on which equal strings are one object


def describe(value: Any) -> tuple[int, int]:
    """A fingerprint of everything that the value holds, and about how many bytes that is."""
    return Describer().describe(value)


def _without_accidents(value: Any) -> Any:
    """Leaves out what differs between processes and machines: the order of a set, and where a file was mounted."""
    if type(value) is dict:
        if _LOCATION_FIELDS.isdisjoint(value) and _HOLDS_ACCIDENTS.isdisjoint(map(type, value.values())):
            return value
        return {name: _without_accidents(field) for name, field in value.items() if name not in _LOCATION_FIELDS}
    if isinstance(value, (set, frozenset)):
        return sorted(map(describe, value))
    return value
