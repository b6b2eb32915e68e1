"""A sequence of matrix operations as a table of numbers. Nothing is computed here."""

import struct
import weakref
from array import array
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

LANES = 16
"""Rows in scratch memory are filled up with zeros to a multiple of this many floats."""
_STRIP = 64
"""The columns of a symmetric product that are computed together."""


class Code(IntEnum):
    """What an instruction does to its target, from the matrices `left`, `right` and `addend`."""

    PRODUCT = 0  # target = alpha·left·right + beta·addend + gamma·I
    COPY = 1  # target = alpha·left, with zeros after the first `depth` columns
    NORMALIZE = 2  # See `Recorder.normalize`.


class Memory(IntEnum):
    SCRATCH = 0
    INPUT = 1
    OUTPUT = 2


class View(NamedTuple):
    """Where an operand lies. Offsets and strides count floats."""

    memory: Any = Memory.SCRATCH
    offset: Any = 0
    row_stride: Any = 0
    column_stride: Any = 1

    def at(self, row: int, column: int) -> "View":
        offset = self.offset + row * self.row_stride + column * self.column_stride
        return self._replace(offset=offset)

    @property
    def transposed(self) -> "View":
        return View(self.memory, self.offset, self.column_stride, self.row_stride)


class Instruction(NamedTuple):
    """One row of the table, in which every number takes 8 bytes."""

    code: Any
    rows: Any
    depth: Any
    columns: Any
    target: View
    left: View
    right: View = View()
    addend: View = View()
    alpha: Any = 1.0
    beta: Any = 0.0
    gamma: Any = 0.0

    def to_bytes(self) -> bytes:
        views = (*self.target, *self.left, *self.right, *self.addend)
        return _FORMAT.pack(*self[:4], *views, *self[-3:])


_FORMAT = struct.Struct("=20q3d")
INSTRUCTION_BYTES = _FORMAT.size


@dataclass(frozen=True)
class Sequence:
    """A finished table.

    Attributes:
        scratch: The floats of scratch memory that it needs.
        cost: Its multiply-adds.
    """

    table: "array[int]"
    scratch: int
    cost: int


class Slot:
    """A matrix in scratch memory, whose room is used again once this object is gone."""

    def __init__(self, view: View, rows: int, columns: int) -> None:
        self.view, self.shape = view, (rows, columns)


class Recorder:
    """Writes a sequence. Each method returns the slot in which its result will be."""

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._scratch = 0
        self._free: dict[int, list[int]] = {}  # The offsets of unused rooms, by size.

    def load(self, source: View, rows: int, columns: int) -> Slot:
        slot = self._new_slot(rows, columns)
        self._add(Code.COPY, rows, columns, _padded(columns), slot.view, source)
        return slot

    def store(self, slot: Slot, target: View, factor: float) -> None:
        """Write `factor` times a matrix. One of the target's strides must be 1."""
        source, (rows, columns) = slot.view, slot.shape
        if target.column_stride != 1:
            source, target, rows, columns = source.transposed, target.transposed, columns, rows
        self._add(Code.COPY, rows, columns, columns, target, source, alpha=factor)

    def gram(self, x: Slot) -> Slot:
        """Return `Xᵀ·X`."""
        rows, columns = x.shape
        return self.product(Slot(x.view.transposed, columns, rows), x, is_symmetric=True)

    def product(
        self,
        left: Slot,
        right: Slot,
        alpha: float = 1,
        beta: float = 0,
        gamma: float = 0,
        is_symmetric: bool = False,
    ) -> Slot:
        """Return `alpha·left·right + beta·left + gamma·I`.

        Of a large result that is symmetric, one triangle is computed and then mirrored.
        """
        (rows, depth), columns = left.shape, _padded(right.shape[1])
        result = self._new_slot(rows, right.shape[1])
        strip = _STRIP if is_symmetric and columns > 1.5 * _STRIP else columns
        for first in range(0, columns, strip):
            width, top = min(strip, columns - first), first if strip < columns else 0
            target, addend = (slot.view.at(top, first) for slot in (result, left))
            operands = left.view.at(top, 0), right.view.at(0, first), addend if beta else target
            self._add(Code.PRODUCT, rows - top, depth, width, target, *operands, alpha, beta, gamma)
            if (below := rows - first - width) > 0 and strip < columns:
                beside, source = target.at(0, width), target.at(width, 0).transposed
                self._add(Code.COPY, width, below, _padded(below), beside, source)
        return result

    def normalize(
        self, x: Slot, gram: Slot, eps: float, tight: bool, ridge: float
    ) -> tuple[Slot, Slot]:
        """Divide X by its Frobenius norm or else `eps`, and its Gram matrix by the square of that.

        Args:
            tight: Go on to divide the Gram matrix by its own norm, and X by the root of that.
            ridge: What is then added to the Gram matrix's diagonal.
        """
        rows, side = x.shape
        numbers = {"alpha": eps**2, "beta": float(tight), "gamma": ridge}
        self._add(Code.NORMALIZE, rows, side, _padded(side), gram.view, x.view, **numbers)
        return x, gram

    def finish(self) -> Sequence:
        products = (one for one in self._instructions if one.code is Code.PRODUCT)
        cost = sum(one.rows * one.depth * one.columns for one in products)
        table = array("B", b"".join(one.to_bytes() for one in self._instructions))
        return Sequence(table, self._scratch, cost)

    def _add(self, *fields: Any, **numbers: Any) -> None:
        self._instructions.append(Instruction(*fields, **numbers))

    def _new_slot(self, rows: int, columns: int) -> Slot:
        stride = _padded(columns)
        if stride % (8 * LANES) == 0:  # Such rows would compete for a few sets of the cache.
            stride += LANES
        free = self._free.setdefault(rows * stride, [])
        if not free:
            free.append(self._scratch)
            self._scratch += rows * stride
        slot = Slot(View(Memory.SCRATCH, free.pop(), stride), rows, columns)
        weakref.finalize(slot, free.append, slot.view.offset)
        return slot


def _padded(columns: int) -> int:
    return -(-columns // LANES) * LANES
