"""A hash of everything that an object can reach: its values, its tensors and its code.

A stored run is reused only under the same fingerprint. So the hash errs on one side: two equal
things may differ in it, which costs a repeated run, but two things that differ never agree.

The user's own functions, classes and modules are followed into their bytecode, closures and
globals. Hashing their files would not do: a notebook has none, and a global's value may come from
anywhere. An installed library stands for itself by its name, its version and when it was
installed, and wolfling by its source.
"""

import copyreg
import dis
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PACKAGE = Path(__file__).parents[1]
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_LIBRARIES = ("<frozen", *(f"{folder}{os.sep}" for folder in (_PACKAGE, *_INSTALLED)))
"""How the paths of files that are not the user's begin."""
_ATOMS = (type(None), bool, int, float, complex, str)
_BOOKKEEPING = {"__builtins__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}


def fingerprint(*roots: object) -> str:
    """Hash these objects and all that they refer to. Another process gets the same hash."""
    digest = hashlib.sha256()
    seen: dict[int, tuple[int, object]] = {}  # Holds each object, so that no id is used twice.
    stack = list(roots)
    while stack:
        value = stack.pop()
        if type(value) in _ATOMS:
            digest.update(f"{value!r},".encode(errors="backslashreplace"))
        elif isinstance(value, bytes | bytearray | memoryview):
            digest.update(hashlib.sha256(value).digest())
        elif type(value) is not tuple and id(value) in seen:
            digest.update(f"@{seen[id(value)][0]},".encode())
        else:
            seen[id(value)] = len(seen), value
            parts = list(_parts(value))
            digest.update(f"{type(value).__qualname__}*{len(parts)},".encode())
            stack += parts
    return digest.hexdigest()


@cache
def source_fingerprint() -> str:
    """Hash wolfling's own source, which changes between releases too."""
    return fingerprint([path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))])


def _parts(value: Any) -> Iterable[object]:
    """Return what a value is made of."""
    if type(value) in (list, tuple):
        return value
    if type(value) in (dict, MappingProxyType):
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, Tensor):
        return _tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return str(value.dtype), value.shape, np.ascontiguousarray(value).data
    if isinstance(value, CodeType):
        return (
            value.co_code,
            value.co_exceptiontable,
            value.co_consts,
            value.co_names,
            value.co_varnames,
        )
    if isinstance(value, FunctionType):
        return _function(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, type):
        return _class(value)
    if isinstance(value, ModuleType):
        return _module(value)
    return _instance(value)


def _tensor(tensor: Tensor) -> Iterator[object]:
    yield type(tensor), str(tensor.dtype), tensor.requires_grad, dict(vars(tensor))
    if not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
        dense = tensor.detach().cpu().to_dense()
        dense = dense.dequantize() if dense.is_quantized else dense.resolve_conj()
        yield tuple(dense.shape), dense.stride()
        yield dense.contiguous().view(-1).view(torch.uint8).numpy().data


def _function(function: FunctionType) -> Iterator[object]:
    yield function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            yield None
    code, namespace = function.__code__, function.__globals__
    if _in_library(code.co_filename):
        yield _library(namespace.get("__name__", "")), code.co_qualname, code.co_firstlineno
        return
    yield code, vars(function)
    yield [namespace.get(name) for name in _names(code, "LOAD_GLOBAL", "LOAD_NAME")]
    if imports := set(_names(code, "IMPORT_NAME")):
        yield [sys.modules.get(name) for name in sorted(imports)]
        yield _sources(imports | {namespace.get("__package__") or ""})


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    """Yield the names that these operations take, in nested functions too."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, *operations)


def _sources(imports: set[str]) -> list[object]:
    """Read the user's packages behind imports that may not have run yet, and behind theirs."""
    sources: dict[str, list[bytes]] = {"": []}
    while tops := {name.partition(".")[0] for name in imports} - sources.keys():
        for top in tops:
            spec = PathFinder.find_spec(top)
            paths = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
            own = [Path(path) for path in paths if not _in_library(path)]
            files = [file for path in own for file in (path, *sorted(path.rglob("*.py")))]
            sources[top] = [file.read_bytes() for file in files if file.suffix == ".py"]
            for source in sources[top]:
                with suppress(SyntaxError):
                    imports |= set(_names(compile(source, top, "exec"), "IMPORT_NAME"))
    return [(_installation(top), sources[top]) for top in sorted(sources)]


def _class(cls: type) -> Iterator[object]:
    yield cls.__qualname__
    if _is_library(sys.modules.get(cls.__module__)):
        yield _library(cls.__module__)
    else:
        yield cls.__bases__
        yield from (item for item in vars(cls).items() if item[0] not in _BOOKKEEPING)


def _module(module: ModuleType) -> Iterable[object]:
    if _is_library(module):
        return [_library(module.__name__)]
    return [item for item in vars(module).items() if not item[0].startswith("__")]


def _instance(value: Any) -> Iterator[object]:
    """Take what `pickle` would save of an object, or its attributes where pickle cannot."""
    yield type(value)
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # A lock, an open file or the like. Each refuses in its own way.
        reduced = (getattr(value, "__dict__", None),)
    reduced = (reduced,) if isinstance(reduced, str) else reduced
    yield reduced[:3]
    yield [list(items or ()) for items in reduced[3:5]]  # A list's and a dictionary's.
    if callable(value) or isinstance(value, classmethod):
        yield getattr(value, "__wrapped__", None)  # As in a cached function.


def _is_library(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    if module.__name__.partition(".")[0] == "torch":  # Some of its modules name no real file.
        return True
    folders = getattr(vars(module).get("__spec__"), "submodule_search_locations", None) or ()
    return all(map(_in_library, filter(None, (vars(module).get("__file__"), *folders))))


def _in_library(path: str) -> bool:
    return (path + os.sep).startswith(_LIBRARIES)


def _library(module: str) -> str:
    top = module.partition(".")[0]
    version = vars(sys.modules[top]).get("__version__") if sys.modules.get(top) else None
    return f"{module} {version} {_installation(top)}"


@cache
def _installation(top: str) -> float | None:
    """Tell when a library was installed. Many state no version, or keep it through changes."""
    spec = PathFinder.find_spec(top)
    file = Path(spec.origin) if spec and spec.origin else None
    if file and file.is_file() and _in_library(str(file)) and top != _PACKAGE.name:
        return file.stat().st_mtime
    return None
