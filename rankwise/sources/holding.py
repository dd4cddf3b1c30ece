"""The forms in which a stream's examples wait in a buffer and travel between processes."""

import io
import pickle
import struct
from typing import Any

import msgspec
import numpy as np
import torch

_LEAST_TOKENS = 16  # a shorter list is not worth converting
_TOKEN_TYPE = np.dtype("<i4")
_NUMPY_TYPES = (
    torch.float64, torch.float32, torch.float16, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8,
    torch.bool,
)  # fmt: skip


class Tokens(msgspec.Struct, gc=False):
    """A list of tokens as 32-bit numbers.

    As Python's integers they would take ten times the memory, and the garbage collector would visit each of them.
    """

    data: bytes


class Packed(msgspec.Struct, gc=False):
    """A pickled example. Sent as they are, a buffer's tensors would each hold a file descriptor open."""

    data: bytes


_MAY_BE_CHANGED = frozenset({Packed, Tokens, dict, tuple})  # the types that `compact` and `pack` can give


def compact(example: Any) -> Any:
    """The example with `Tokens` for its lists of them. It looks at the fields of a dict or tuple, and no deeper."""
    kind = type(example)
    if kind is dict and list in map(type, example.values()):
        return {name: _as_tokens(field) for name, field in example.items()}
    if kind is tuple and list in map(type, example):
        return tuple(map(_as_tokens, example))
    return _as_tokens(example) if kind is list else example


def pack(example: Any) -> Packed:
    """The example in a form that can go to another process. One that is packed already stays as it is."""
    if type(example) is Packed:
        return example
    file = io.BytesIO()
    _Packer(file, pickle.HIGHEST_PROTOCOL).dump(example)
    return Packed(file.getvalue())


def unpack(example: Any, *, as_arrays: bool = False) -> Any:
    """The inverse of `compact` and `pack`. With `as_arrays`, lists of tokens come back as arrays, which is quicker."""
    if type(example) is Packed:
        example = pickle.loads(example.data)
    kind = type(example)
    if kind is dict and Tokens in map(type, example.values()):
        return {name: _restored(field, as_arrays) for name, field in example.items()}
    if kind is tuple and Tokens in map(type, example):
        return tuple(_restored(field, as_arrays) for field in example)
    return _restored(example, as_arrays)


def unpack_all(examples: list[Any], *, as_arrays: bool = False) -> list[Any]:
    """`unpack` for each."""
    if _MAY_BE_CHANGED.isdisjoint(map(type, examples)):
        return list(examples)
    return [unpack(example, as_arrays=as_arrays) for example in examples]


def _as_tokens(field: Any) -> Any:
    if type(field) is not list or len(field) < _LEAST_TOKENS or type(field[0]) is not int:
        return field
    try:
        data = struct.pack(f"<{len(field)}i", *field)
        # A tensor of one integer packs as well. It shows in the sum, which is quicker than a look at every type.
        return Tokens(data) if type(sum(field)) is int else field
    except Exception:  # it holds larger numbers, or other things too, such as an image, each with its own error
        return field


def _restored(field: Any, as_array: bool) -> Any:
    if type(field) is not Tokens:
        return field
    tokens = np.frombuffer(field.data, _TOKEN_TYPE)
    return tokens.astype(np.int64) if as_array else tokens.tolist()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends a tensor's own elements, not all that it is a view of. Through numpy is several times quicker."""
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
            return NotImplemented
        if value.dtype in _NUMPY_TYPES and not value.requires_grad:
            return torch.from_numpy, (value.numpy(force=True),)
        return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
