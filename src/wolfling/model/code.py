"""The names that a model's code mentions, for what a run cannot show."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import chain
from types import CodeType, FunctionType

from torch import nn

Lookup = tuple[str, ...]
"""Attributes that are looked up one on another. `self.head.weight.T` gives `(head, weight, T)`."""


def global_names(code: CodeType) -> set[str]:
    """Return the global names that a function reads."""
    return {step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"}


def lookups_in_forward(layer: nn.Module) -> set[Lookup]:
    """Return the lookups in a layer's `forward`, and in those of its methods that it names."""
    lookups: set[Lookup] = set()
    seen, pending = set[str](), {"forward"}
    while pending:
        seen.add(name := pending.pop())
        if name != "forward" and hasattr(nn.Module, name):
            continue
        for owner in (layer, *type(layer).__mro__):
            if isinstance(method := vars(owner).get(name), FunctionType):
                found = _lookups(getattr(inspect.unwrap(method), "__code__", method.__code__))
                lookups |= found
                pending |= set(chain(*found)) - seen
    return lookups


@cache
def _lookups(code: CodeType) -> frozenset[Lookup]:
    """Return a function's lookups. A global name starts one."""
    runs: list[list[str]] = [[]]
    for step in _instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            runs[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            runs.append([step.argval] if step.opname == "LOAD_GLOBAL" else [])
    return frozenset(tuple(run) for run in runs if run)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions, and those of the functions and comprehensions in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
