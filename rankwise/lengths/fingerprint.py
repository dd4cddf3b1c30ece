"""A hash of a dataset and a length function that is the same in every process.

cloudpickle finds what they hold and refer to, and SHA-256 hashes its output. The code here only leaves out what
differs from one process to the next: addresses, the order of sets, line numbers and the trainer's state.
"""

import hashlib
import json
import marshal
import os
import re
import sys
import sysconfig
import types
from contextlib import ExitStack
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

_PIECE = 4096
_PLAIN = {type(None), bool, int, float, str, bytes}
INSTALLED = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib') + os.sep)}|(site|dist)-packages")
# These differ by rank or by run and hold no examples. A method such as `self.length` brings them in through `self`.
_RUN_STATE = re.compile(
    r"(lightning\.\w+|pytorch_lightning|lightning_fabric)\.(trainer|fabric|loggers|strategies)\b|accelerate\."
    r"|transformers\.trainer\.|torch\.(distributed|optim|device|_C\.Generator)\b|logging\.|_thread\.|threading\."
    r"|random\.|numpy\.random\."
)
# Every rank must have the same lengths, so they cannot depend on these attributes.
_RANK_NAMES = {"rank", "local_rank", "global_rank", "node_rank", "process_index", "local_process_index"}


class Fingerprint(NamedTuple):
    digest: str
    unhashed: list[str]  # the kinds of object, such as an open file, that count only by their class


def fingerprint(*values: object) -> Fingerprint:
    """Hash `values` with the code of the user's own functions and classes, and the versions of libraries."""
    pickled = hashlib.sha256(sys.version.encode())
    with ExitStack() as registrations:
        pickler = _StablePickler(pickled, registrations)
        for value in values:
            try:
                pickler.dump(value)
            except Exception as error:  # such as objects that are nested too deeply
                pickler.unhashed.add(f"an object that pickle refuses ({error!r})")
    digest = hashlib.sha256(pickled.digest() + pickler.plain_values.digest()).hexdigest()[:32]
    return Fingerprint(digest, sorted(pickler.unhashed))


def file_stamp(path: str | os.PathLike[str]) -> tuple[str, int, int]:
    status = os.stat(path)
    return os.fspath(path), status.st_size, status.st_mtime_ns


class _StablePickler(cloudpickle.Pickler):
    """Writes to a hash. The pickle is never loaded, so an object may be replaced by any description of it."""

    def __init__(self, output: "hashlib._Hash", registrations: ExitStack) -> None:
        super().__init__(types.SimpleNamespace(write=output.update), protocol=5)
        self._registrations = registrations
        self.plain_values = hashlib.sha256()
        self.unhashed: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        """Hash numbers, text and flat containers directly: pickle's output depends on which are shared."""
        kind = type(value)
        if kind is dict:
            is_flat = _PLAIN.issuperset(map(type, value)) and _PLAIN.issuperset(map(type, value.values()))
        else:
            is_flat = kind in (list, tuple, set, frozenset) and _PLAIN.issuperset(map(type, value))
        if is_flat and kind is list and len(value) > _PIECE:  # so that no copy of a whole corpus is made
            return tuple(value[start : start + _PIECE] for start in range(0, len(value), _PIECE))
        if is_flat or kind is str or kind is bytes:
            # Version 2 of marshal records no sharing, and sorts sets.
            self.plain_values.update(marshal.dumps(value, 2))
            return 0
        if kind in (set, frozenset):
            return sorted(value, key=repr)
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if value is tuple:  # every description below is built with it
            return NotImplemented
        try:
            description = _describe(value)
        except Exception:  # such as a tokenizer with a part written in Python
            description = None
        if description is None:
            return self._reduce_instance(value)
        # As the state, which is written after the object is noted, a description may refer back to the object.
        return tuple, (), description

    def _reduce_function(self, function: types.FunctionType) -> Any:
        module = sys.modules.get(function.__module__)
        registered = cloudpickle.list_registry_pickle_by_value()
        if module and module.__name__ not in registered and not _is_library(function.__module__):
            # Otherwise a function that can be imported is pickled by its name, and an edit goes unnoticed.
            cloudpickle.register_pickle_by_value(module)
            self._registrations.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(function)

    def _reduce_instance(self, value: Any) -> Any:
        kind = type(value)
        try:
            recipe = self.dispatch_table[kind](value) if kind in self.dispatch_table else value.__reduce_ex__(5)
        except Exception:  # each library has its own way to refuse
            self.unhashed.add(f"a {kind.__name__} object")
            return tuple, (), (kind, getattr(value, "__dict__", None))
        if isinstance(recipe, str):  # pickled by name, as a function under functools.cache is
            return tuple, (), (recipe, getattr(value, "__wrapped__", None))
        if not _is_library(kind.__module__) and "__getstate__" in vars(kind):  # it may leave out a tokenizer
            recipe = *recipe[:2], object.__getstate__(value), *recipe[3:]
        if len(recipe) > 2 and type(recipe[2]) is dict:
            state = {name: part for name, part in recipe[2].items() if name not in _RANK_NAMES}
            recipe = *recipe[:2], state, *recipe[3:]
        return recipe


def _describe(value: Any) -> tuple[Any, ...] | None:
    """Return what counts of an object whose own pickle would be unstable, too large or too little."""
    kind = type(value)
    if isinstance(value, type):
        if _is_library(value.__module__):
            return value.__module__, value.__qualname__, _version(value.__module__)
        return value.__qualname__, value.__bases__, _members(value)
    if isinstance(value, types.ModuleType):
        return value.__name__, _version(value.__name__) if _is_library(value.__name__) else _members(value)
    if kind is types.CodeType:  # without its file and lines, so that an edit elsewhere in the script is no change
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, value.co_consts, value.co_exceptiontable, names
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if _RUN_STATE.match(f"{kind.__module__}.{kind.__name__}"):
        return (kind,)
    if isinstance(value, np.memmap) and value.filename:  # may be far larger than memory
        whole = value.base if isinstance(value.base, np.memmap) else value
        start = value.offset + value.ctypes.data - whole.ctypes.data
        return file_stamp(value.filename), start, value.shape, value.strides, value.dtype
    if isinstance(value, torch.nn.Parameter):  # a model's weights are no data, and are random until ranks share them
        return (tuple(value.shape),)
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value)
    if kind is getattr(sys.modules.get("datasets"), "Dataset", None):
        return _describe_arrow_dataset(value)
    if kind.__module__.startswith("transformers.") and hasattr(kind, "backend_tokenizer"):
        return _describe_tokenizer(value)
    return None


def _describe_tokenizer(tokenizer: Any) -> tuple[Any, ...]:
    """Leave out what each call sets anew, which differs between a rank that has tokenized and one that has not."""
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    settings = {name: part for name, part in vars(tokenizer).items() if part is not tokenizer.backend_tokenizer}
    return type(tokenizer), backend, settings | {"deprecation_warnings": None}


def _describe_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.is_nested:
        return tuple(tensor.unbind())
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().to_dense().reshape(-1))
    return str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(packed.view(torch.uint8).numpy().data).digest()


def _describe_arrow_dataset(dataset: Any) -> tuple[Any, ...]:
    form = dataset.format, repr(dataset.features)
    if dataset.cache_files:
        return form, dataset._fingerprint, [file_stamp(file["filename"]) for file in dataset.cache_files]
    # In memory, a map that read a changed file keeps its fingerprint, so the rows themselves count.
    rows = hashlib.sha256()
    for table in dataset.with_format("arrow").iter(batch_size=_PIECE):
        for batch in table.to_batches():
            rows.update(batch.serialize())
    return form, rows.digest()


def _members(owner: type | types.ModuleType) -> dict[str, Any]:
    """Return what the user defined, without the entries that Python keeps for itself."""
    return {
        name: member
        for name, member in vars(owner).items()
        if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _is_library(module_name: str) -> bool:
    if module_name in ("__main__", "__mp_main__"):
        return False
    module = sys.modules.get(module_name)
    file = getattr(module, "__file__", None)
    if file is None:
        return module is not None or module_name.partition(".")[0] in sys.modules
    return bool(INSTALLED.search(file)) or not file.endswith(".py")


def _version(module_name: str) -> str:
    return str(getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", ""))
