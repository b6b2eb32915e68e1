"""The table of rules: one function for each of torch's operations that is compiled directly.

A rule takes a `Call` and then the operation's own arguments, with an `Array` for each tensor. It
returns an array, or a list of them. torch decomposes the other operations into these.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from wolfling.export.graph import Graph
from wolfling.export.sizes import Shape

Rule = TypeVar("Rule", bound=Callable[..., Any])

_RULES: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    """The graph, and the shape and type of each result as torch works them out.

    Attributes:
        torch_strides: Gives the strides that torch has for the first argument, then its offset.
    """

    graph: Graph
    shapes: list[Shape]
    dtypes: list[torch.dtype]
    torch_strides: Callable[[], Shape]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for operations, such as "add", or for single overloads, such as "max.dim"."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def rule_for(operation: Any) -> Callable[..., Any] | None:
    namespace, _, overload = str(operation).partition(".")
    if namespace not in ("aten", "prims", "wolfling"):
        return None
    return _RULES.get(overload) or _RULES.get(overload.partition(".")[0])
