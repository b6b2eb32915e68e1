"""The graph that a traced step leaves behind."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from wolfling.ops.table import REAL, Barrier, Kind, Leaf, Part, Primitive


class Extent(IntEnum):
    """How many numbers a value has: one for the tensor, for each block or for each weight."""

    SCALAR = 0
    BLOCK = 1
    FIELD = 2


@dataclass(eq=False, slots=True)
class Node:
    """One value.

    Attributes:
        data: What the operation needs beside its operands, such as a leaf's name or number.
    """

    op: Primitive | Leaf | Barrier | Part
    args: tuple["Node", ...] = ()
    data: Any = None
    kind: Kind = REAL
    extent: Extent = Extent.SCALAR

    @property
    def is_field(self) -> bool:
        return self.extent is Extent.FIELD

    @property
    def is_barrier(self) -> bool:
        return isinstance(self.op, Barrier)

    @property
    def fields(self) -> list["Node"]:
        """The operands that hold a number for each weight."""
        return [arg for arg in self.args if arg.is_field]


def in_order(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """List the outputs and all that they need, operands first, stopping at what is `known`."""
    ordered: dict[Node, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        node = pending[-1]
        if node in ordered or node in known:
            pending.pop()
        elif needed := [arg for arg in node.args if arg not in ordered and arg not in known]:
            pending += needed[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def lifetimes(nodes: list[Node], kept: Iterable[Node | None]) -> list[tuple[Node, list[Node]]]:
    """Pair each node with the operands that nothing needs after it, unless they are `kept`."""
    needed, pairs = set(kept), []
    for node in reversed(nodes):
        pairs.append((node, list(set(node.args) - needed)))
        needed.update(node.args)
    return pairs[::-1]
