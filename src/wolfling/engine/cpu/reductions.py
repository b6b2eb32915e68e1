"""What a pass gathers as it goes: the totals of `ops.dot` and `ops.peak`, and `ops.collect`."""

import math
from typing import Any

from llvmlite import ir

from wolfling.engine.cpu.tables import LANES, Tables
from wolfling.engine.layout import CHUNK
from wolfling.jit.function import Function
from wolfling.jit.values import F64, I16, I64, Value, ceil_div, fma, fold, maximum, where
from wolfling.ops.table import Barrier


class Accumulator:
    """A sum, or a maximum and how often it occurs, over the vectors of a chunk or over chunks."""

    def __init__(self, f: Function, reduction: Any, kind: ir.Type) -> None:
        self.f, self.kind, self.is_sum = f, kind, reduction is Barrier.DOT
        neutral = [0] if self.is_sum else [-math.inf, 0]
        self.parts = [f.variable(start, kind) for start in neutral]

    def add(self, operands: list[Value], mask: Value | None) -> None:
        """Take in one vector of the reduction's operands, less the lanes outside `mask`."""
        before = self._get()
        if self.is_sum:
            after = [fma(*operands, *before)]
        else:
            after = self._merged(before, [*operands, self.f.convert(1, self.kind)])
        if mask is not None:
            after = [where(mask, new, old) for new, old in zip(after, before, strict=True)]
        self._set(after)

    def merge(self, parts: list[Value]) -> None:
        """Take in another accumulator's result."""
        self._set(self._merged(self._get(), parts))

    def result(self) -> list[Value]:
        parts = self._get()
        return fold(self._merged, parts) if parts[0].is_vector else parts

    def _merged(self, one: list[Value], other: list[Value]) -> list[Value]:
        if self.is_sum:
            return [one[0] + other[0]]
        largest = maximum(one[0], other[0])
        first, second = (where(value == largest, count, 0) for value, count in (one, other))
        return [largest, first + second]

    def _get(self) -> list[Value]:
        return [part.value for part in self.parts]

    def _set(self, values: list[Value]) -> None:
        for part, value in zip(self.parts, values, strict=True):
            part.value = value


class Collector:
    """Lists some of the entries from `start` to `stop`, which lie in one chunk.

    The loop over the chunk only sets a bit for each entry that is wanted, since a branch there
    could not be predicted. The threads then append their chunks' entries in whatever order.
    """

    def __init__(self, tables: Tables, element: ir.Type, start: Value, stop: Value) -> None:
        self.f = f = tables.f
        self.tables, self.element, self.start, self.length = tables, element, start, stop - start
        self.values = f.array(element, CHUNK)
        self.bits = f.array(I16, CHUNK // LANES + 4)
        # The bits are read 64 at a time, so those after the last vector's must be 0.
        f.put(f.convert(0, I64), f.at(self.bits, I16, ceil_div(self.length, LANES)))

    def add(self, is_wanted: Value, values: Value, index: Value, mask: Value | None) -> None:
        """Take in the vector that starts at the entry `index`."""
        is_wanted = is_wanted if mask is None else is_wanted & mask
        self.f.put(values, self.values, index - self.start)
        self.f.put(is_wanted.view(I16), self.bits, (index - self.start) // LANES)

    def flush(self) -> None:
        """Append the wanted entries to the list that all threads share, as far as there is room."""
        f, args = self.f, self.tables.args
        words, count = ceil_div(self.length, 64), f.variable(0)
        with f.loop(0, words) as word:
            count.value += f.get(self.bits, I64, word).math("ctpop")
        row = f.variable(f.fetch_add(args.collected, count.value))
        with f.loop(0, words) as word:
            bits = f.variable(f.get(self.bits, I64, word))
            with f.loop_while(lambda: (bits.value != 0) & (row.value < args.capacity)):
                offset = 64 * word + bits.value.trailing_zeros()
                value = f.get(self.values, self.element, offset)
                for column, cell in enumerate([self.tables.tensor, self.start + offset, value]):
                    f.put(cell.to(F64), args.collected, 1 + 3 * row.value + column)
                bits.value &= bits.value - 1
                row.value += 1
