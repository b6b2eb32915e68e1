"""The names that a model's code mentions, for what a run cannot show."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType

from torch import nn


def global_names(code: CodeType) -> set[str]:
    """Return the global names that a function reads."""
    steps = (step for part in _with_inner(code) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}


def names_in_forward(layer: nn.Module) -> set[str]:
    """Return the attributes and globals in a layer's `forward`, and in the methods it calls."""
    names, pending = set[str](), {"forward"}
    while pending:
        names.add(name := pending.pop())
        if name == "forward" or not hasattr(nn.Module, name):
            for owner in (layer, *type(layer).__mro__):
                method = vars(owner).get(name)
                if isinstance(method, FunctionType):
                    code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                    pending |= _names_in(code) - names
    return names


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in _with_inner(code) for name in part.co_names)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
