"""A digest of all that a dataset and a length function can reach, and a list of what it cannot vouch for.

Trust is by allow-list. The user's own code is read: its bytecode, and the globals, closures and attributes
that it names. Library objects count only if the library is known to compute from memory alone.
"""

import dataclasses
import dis
import hashlib
import marshal
import os
import re
import sys
import sysconfig
import types
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_SELF_CONTAINED = re.compile(
    r"(builtins|_?abc|_?collections|copyreg|dataclasses|enum|_?functools|itertools|json|math|_?operator|re"
    r"|string|types|typing|unicodedata|numpy|pandas|pyarrow\.lib|torch|_?regex|sentencepiece|tiktoken"
    r"|tokenizers|datasets\.features|transformers\.(.+\.)?tokenization_\w+)(\.|$)"
)
# The ways out of memory that those libraries and the builtins offer.
_REACHES_OUT = re.compile(
    r"open|open_\w+|input|eval|exec|globals|__import__|hash|load|load_\w+|loadtxt|read_\w+"
    r"|genfromtxt|fromfile|fromregex|from_file|from_pretrained|memmap|memory_map|OSFile|input_stream|hub"
    r"|\w*File|HDFStore|DataSource|get_encoding|encoding_for_model|rand|randn|randint|randperm|random"
)
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__"}
_NEVER_RUN = {"__init__", "__post_init__", "__new__", "__del__", "__repr__", "__getstate__", "__setstate__"}
_PLAIN = {type(None), bool, int, float, complex, str, bytes, type(...)}
_INSTALLED = re.compile(rf"^<frozen|^{re.escape(sysconfig.get_path('stdlib') + os.sep)}|(site|dist)-packages")
_PIECE = 4096


class Fingerprint:
    """`digest` changes whenever the result could, unless `unseen` names something that it may also read."""

    def __init__(self, *values: object) -> None:
        self.unseen: dict[str, None] = {}
        self._hash = hashlib.sha256(sys.version.encode())
        self._visited: dict[int, tuple[int, object]] = {}  # holds each object, so that its id is not reused
        self._names: set[str] = set()
        self._namespaces: list[dict[str, object]] = []
        try:
            self._add(values)
            self._add_named_attributes()
        except RecursionError:
            self.unseen["objects that are nested too deeply"] = None
        self.digest = self._hash.hexdigest()[:32]

    def _feed(self, *plain: Any) -> None:
        self._hash.update(marshal.dumps(plain, 2))  # version 2 does not depend on which objects are shared

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            return self._feed(value)
        if kind not in (list, tuple, dict) or len(value) > _PIECE:
            if id(value) in self._visited:
                return self._feed("again", self._visited[id(value)][0])
            self._visited[id(value)] = (len(self._visited), value)
        if kind in (list, tuple, dict, set, frozenset):
            self._add_container(value)
        elif kind is types.CodeType:
            self._add_code(value)
        elif kind is types.FunctionType:
            self._add_function(value)
        elif kind is types.MethodType:
            self._add((value.__func__, value.__self__))
        elif kind in (staticmethod, classmethod, property):
            self._add(value.fget if kind is property else value.__func__)
        elif isinstance(value, types.ModuleType):
            self._add_module(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, (np.ndarray, torch.Tensor)):
            self._add_array(value)
        elif kind is _if_imported("datasets", "Dataset"):
            self._add_arrow_dataset(value)
        elif kind is _if_imported("datasets", "Column"):
            self._add((value.column_name, value.source))
        elif kind is _if_imported("pandas", "DataFrame"):
            self._add(list(value.items()))
        elif kind is _if_imported("pandas", "Series"):
            self._add((value.index.to_numpy(), value.to_numpy()))
        else:
            self._add_instance(value)

    def _add_container(self, value: Any) -> None:
        self._feed(type(value).__name__, len(value))
        if isinstance(value, dict):
            value = [*value, *value.values()]
        elif isinstance(value, (set, frozenset)):
            value = sorted(value, key=repr)  # the order of a set of strings differs between processes
        for start in range(0, len(value), _PIECE):
            piece = value[start : start + _PIECE]
            if _PLAIN.issuperset(map(type, piece)):
                self._feed(piece)
            else:
                for item in piece:
                    self._add(item)

    def _add_array(self, value: Any) -> None:
        self._feed(str(value.dtype), tuple(value.shape))
        if isinstance(value, np.memmap):  # may be far larger than memory
            self.unseen["a numpy.memmap"] = None
            self._feed(file_stamp(value.filename) if value.filename else None)
        elif isinstance(value, torch.Tensor):
            parts = value.unbind() if value.is_nested else [value.to_dense()]
            for part in parts:
                self._feed(tuple(part.shape))
                packed = torch.empty(part.numel(), dtype=part.dtype).copy_(part.detach().reshape(-1))
                self._hash.update(packed.view(torch.uint8).numpy().data)
        elif value.dtype.kind in "biufcSUmM" and type(value) is np.ndarray:
            self._hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        else:
            self._add(value.tolist())

    def _add_arrow_dataset(self, dataset: Any) -> None:
        self._add((dataset.format, repr(dataset.features)))
        if re.search(r"\b(Audio|Image|Video|Pdf|Nifti)\(", repr(dataset.features)):
            self.unseen["media files that a datasets.Dataset points to"] = None
        if dataset.cache_files:
            self._feed(dataset._fingerprint, [file_stamp(one["filename"]) for one in dataset.cache_files])
            return
        # In memory, a map that read a changed file keeps its fingerprint, so the rows themselves count.
        for table in dataset.with_format("arrow").iter(_PIECE):
            for batch in table.to_batches():
                self._hash.update(batch.serialize())

    def _add_code(self, code: types.CodeType) -> None:
        self._feed(code.co_code, code.co_names, code.co_varnames, getattr(code, "co_exceptiontable", None))
        self._add(code.co_consts)
        self._names.update(code.co_names)
        self.unseen.update(dict.fromkeys(filter(_REACHES_OUT.fullmatch, code.co_names)))
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                self.unseen[f"import {step.argval}"] = None

    def _add_function(self, function: types.FunctionType) -> None:
        if _INSTALLED.search(function.__code__.co_filename):
            self._add_library_name(function.__globals__.get("__name__", ""), function.__name__)
        else:
            self._add((function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)))
            scope = function.__globals__
            self._add({name: scope[name] for name in _globals_read(function.__code__) if name in scope})
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            self._add(contents)

    def _add_library_name(self, module: str, name: str) -> None:
        package = sys.modules.get(module.partition(".")[0])
        self._feed(module, name, str(getattr(package, "__version__", "")))
        if not _SELF_CONTAINED.match(module) or _REACHES_OUT.fullmatch(name) or "random" in module:
            self.unseen[f"{module}.{name}".rstrip(".")] = None

    def _add_module(self, module: types.ModuleType) -> None:
        if _is_library(module.__name__):
            self._add_library_name(module.__name__, "")
        else:
            self._namespaces.append(dict(vars(module)))

    def _add_class(self, kind: type) -> None:
        if _is_library(kind.__module__):
            return self._add_library_name(kind.__module__, kind.__name__)
        self._feed(kind.__qualname__)
        for base in kind.__mro__:
            if _is_library(base.__module__) and _SELF_CONTAINED.match(base.__module__):
                self._add(base)
                continue
            members = dict(vars(base))
            self._namespaces.append(members)
            # Python calls these without the code naming them.
            special = {name for name in members if name.startswith("__") and name not in _NEVER_RUN}
            if _is_library(base.__module__):
                special.discard("__str__")  # every LightningDataModule inherits one
            self._add({name: members[name] for name in sorted(special) if _is_function(members[name])})

    def _add_instance(self, value: Any) -> None:
        kind = type(value)
        if kind in (types.MemberDescriptorType, types.GetSetDescriptorType):
            return None
        self._add(kind)
        self._names.add(kind.__name__)
        if isinstance(value, PurePath):
            return self._feed(str(value))
        if isinstance(value, types.BuiltinFunctionType):
            self._add_library_name(value.__module__ or "builtins", value.__name__)
            return self._add(value.__self__)
        state = _attributes(value)
        libraries = [base for base in kind.__mro__ if _is_library(base.__module__)]
        known = [base for base in libraries if _SELF_CONTAINED.match(base.__module__)]
        stateless = (object, torch.utils.data.Dataset, *torch.utils.data.Dataset.__bases__)
        if not dataclasses.is_dataclass(kind) and all(one in stateless or one.__module__ == "abc" for one in known):
            # Only what the code names, or `self.tokenizer` would bring in the trainer and its rank.
            if kind in libraries:
                self._add({name: one for name, one in state.items() if type(one) in _PLAIN})
            return self._namespaces.append(state)
        if not kind.__module__.startswith(("sentencepiece", "tiktoken")):  # only their pickles show the model
            self._add(state)  # pickling may leave out what matters, such as a tokenizer's model
        self._names.update(name for base in known for name in vars(base) if not name.startswith("__"))
        if kind not in libraries and all(base in stateless for base in known):
            return None
        try:
            recipe = value.__reduce_ex__(4) if not isinstance(value, re.Pattern) else (value.pattern, value.flags)
        except Exception:  # each library has its own way to refuse
            self.unseen[f"a {kind.__name__} object"] = None
        else:
            self._add(
                recipe if isinstance(recipe, str) else [*recipe[1:3], *(list(part or ()) for part in recipe[3:5])]
            )
            self._add(recipe[0])

    def _add_named_attributes(self) -> None:
        """Add the attributes that the code names, until that brings in no more code."""
        progress = True
        while progress:
            progress = False
            for index, namespace in enumerate(self._namespaces):  # grows as it is read
                names = set(namespace)
                if self._names & _ANY_ATTRIBUTE:
                    names = {name for name in names if not name.startswith(("__", "_abc_"))}
                else:
                    names &= self._names
                for name in sorted(names):
                    self._feed(index, name)
                    self._add(namespace.pop(name))
                    progress = True


def file_stamp(path: str | os.PathLike[str]) -> tuple[str, int, int]:
    status = os.stat(path)
    return os.fspath(path), status.st_size, status.st_mtime_ns


def _if_imported(module_name: str, name: str) -> object:
    return getattr(sys.modules.get(module_name), name, None)


def _is_library(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    file = getattr(module, "__file__", None)
    if file is None:  # built in, unless it is a notebook
        return module_name != "__main__"
    return module_name != "__main__" and (bool(_INSTALLED.search(file)) or not file.endswith(".py"))


def _is_function(value: object) -> bool:
    return isinstance(value, types.FunctionType) or hasattr(value, "__wrapped__")


def _attributes(value: object) -> dict[str, object]:
    slots = {
        name: getattr(value, name, None)
        for base in type(value).__mro__
        if not _is_library(base.__module__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
    return {**getattr(value, "__dict__", {}), **slots}


def _globals_read(code: types.CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    inner = [one for one in code.co_consts if isinstance(one, types.CodeType)]
    return names + [name for one in inner for name in _globals_read(one)]
