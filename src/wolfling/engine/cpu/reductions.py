"""Running totals for `ops.dot` and `ops.peak`, over the lanes of a chunk or over chunks."""

import math
from typing import Any

from llvmlite import ir

from wolfling.jit.arithmetic import Arithmetic
from wolfling.jit.builder import Register
from wolfling.ops.table import Barrier


class Accumulator:
    """A reduction in progress: a sum, or a maximum and how often it occurs."""

    def __init__(self, emit: Arithmetic, reduction: Any, kind: ir.Type) -> None:
        self.emit, self.kind, self.sums = emit, kind, reduction is Barrier.DOT
        neutral = [0] if self.sums else [-math.inf, 0]
        self.parts = [emit.variable(kind) for _ in neutral]
        self._set([emit.convert(value, kind) for value in neutral])

    def add(self, args: list[Register], mask: Register | None) -> None:
        """Take in one vector of the reduction's arguments, less the lanes outside `mask`."""
        emit, before = self.emit, self._get()
        if self.sums:
            after = [emit.multiply_add(*args, *before)]
        else:
            after = self._merged(before, [*args, emit.convert(1, self.kind)])
        if mask is not None:
            after = [emit.select(mask, *pair) for pair in zip(after, before, strict=True)]
        self._set(after)

    def merge(self, parts: list[Register]) -> None:
        self._set(self._merged(self._get(), parts))

    def folded(self) -> list[Register]:
        parts = self._get()
        return (
            self.emit.fold(self._merged, parts) if isinstance(self.kind, ir.VectorType) else parts
        )

    def _merged(self, one: list[Register], other: list[Register]) -> list[Register]:
        emit = self.emit
        if self.sums:
            return [emit.fadd(*one, *other)]
        largest = emit.maximum(one[0], other[0])
        counts = (
            emit.where(emit.compare("==", value, largest), count, 0)
            for value, count in (one, other)
        )
        return [largest, emit.fadd(*counts)]

    def _get(self) -> list[Register]:
        return [self.emit.get(part, self.kind) for part in self.parts]

    def _set(self, values: list[Register]) -> None:
        for value, part in zip(values, self.parts, strict=True):
            self.emit.put(value, part)
