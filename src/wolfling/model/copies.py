"""A copy of a model that does not lead back to the original.

`copy.deepcopy` shares functions. So a compiled `forward`, a lambda or a hook that holds a layer
would go on running the original's weights. Such functions are rebuilt around the copy.
"""

import contextlib
import copy
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any, TypeVar

from torch import Tensor, nn

from wolfling.model.code import global_names

Model = TypeVar("Model", bound=nn.Module)


def working_copy(model: Model) -> Model:
    """Copy a model with its ties.

    Raises:
        ValueError: The copy would still use the original's layers or weights.
    """
    own = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
    # deepcopy refuses a tensor that has a history, such as a stored activation.
    seeds: dict[int, Any] = {
        id(tensor): tensor.detach().clone() for _, tensor in loose_tensors(model) if tensor.grad_fn
    }
    duplicate = copy.deepcopy(model, dict(seeds))
    if not _holds(duplicate, own):
        return duplicate
    shared = [f for f in _walk(duplicate, own) if isinstance(f, FunctionType) and _holds(f, own)]
    memo = seeds | {id(function): _blank(function) for function in shared}
    duplicate = copy.deepcopy(model, memo)
    for function in shared:
        _fill(memo[id(function)], function, own, memo)
    for path, layer in duplicate.named_modules():
        for name, value in vars(layer).items():
            if name != "_modules" and _holds(value, own, stop=set(map(id, duplicate.modules()))):
                raise ValueError(
                    f"{f'{path}.{name}'.lstrip('.')} reaches the model through a global name or a "
                    "reference that cannot be copied, so a copy would run the original's weights. "
                    "Remove it while you compress the model, and set it on the result."
                )
    return duplicate


def loose_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Find the tensors other than parameters that layers hold, directly or in a container."""
    for path, layer in model.named_modules():
        for name, value in [*vars(layer).items(), *layer.named_buffers(recurse=False)]:
            is_container = isinstance(value, list | tuple | dict) and name != "_buffers"
            for part in _references(value) if is_container else [value]:
                if isinstance(part, Tensor) and not isinstance(part, nn.Parameter):
                    yield f"{path}.{name}".lstrip("."), part


def _blank(function: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in function.__closure__ or ())
    return FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)


def _fill(new: FunctionType, old: FunctionType, own: set[int], memo: dict[int, Any]) -> None:
    """Give a function what another one holds, with the copy's parts for the original's."""

    def moved(value: Any) -> Any:
        return copy.deepcopy(value, memo) if _holds(value, own) else value

    for target, source in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
        for value in _references(source):
            target.cell_contents = moved(value)
    new.__defaults__, new.__kwdefaults__ = moved(old.__defaults__), moved(old.__kwdefaults__)
    vars(new).update({name: moved(value) for name, value in vars(old).items()})


def _holds(value: Any, own: set[int], stop: Iterable[int] = ()) -> bool:
    return any(id(part) in own for part in _walk(value, own.union(stop) if stop else own))


def _walk(root: Any, stop: set[int]) -> Iterator[Any]:
    """Yield all that can be reached from an object without going through those in `stop`."""
    seen, pending = {id(root): root}, [root]
    while pending:
        yield (value := pending.pop())
        for part in () if id(value) in stop else _references(value):
            if id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)


def _references(value: Any) -> list[Any]:
    match value:
        case dict():
            return list(value.values())
        case list() | tuple() | set():
            return list(value)
        case type() | ModuleType() | Tensor():
            return []
        case FunctionType():
            held = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
            return [*held, *_globals_used(value)]
        case CellType():
            with contextlib.suppress(ValueError):
                return [value.cell_contents]
            return []
        case MethodType():
            return [value.__self__, value.__func__]
        case BuiltinMethodType():
            return [value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case weakref.ref():
            return [value()]
    return [getattr(value, "__dict__", None)]


def _globals_used(function: FunctionType) -> Iterator[Any]:
    """Yield the globals that may be parts of a model, without straying into other libraries."""
    for value in map(function.__globals__.get, global_names(function.__code__)):
        if isinstance(value, FunctionType):
            if value.__globals__ is function.__globals__ or hasattr(value, "__wrapped__"):
                yield value
        elif isinstance(value, nn.Module | Tensor | MethodType | partial | list | tuple | dict):
            yield value
