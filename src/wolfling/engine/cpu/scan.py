"""One threaded read of a tensor that sorts its magnitudes into above, inside and below a range."""

import ctypes
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from wolfling.engine.cpu.reductions import Accumulator
from wolfling.jit import compiler, threads
from wolfling.jit.arithmetic import Arithmetic
from wolfling.jit.builder import F32, F64, I1, I16, I64, LANES, POINTER, Register, vector
from wolfling.ops.table import Barrier

_STRETCH = 1 << 14
"""Each stretch of entries has its own totals, so that they do not depend on the threads."""


class _Job(IntEnum):
    VALUES = 0
    FOUND = 1  # Each stretch puts the magnitudes inside the range at its own start.
    TOTALS = 2  # float64: the range, then each stretch's count above, their squares, count inside
    COUNT = 3
    GRAIN = 4


def scan(values: np.ndarray, low: float, high: float) -> tuple[int, float, np.ndarray]:
    """Return how many magnitudes exceed `high`, their sum of squares, and those in [low, high]."""
    found, totals = np.empty_like(values), np.empty((1 + -(-len(values) // _STRETCH), 3))
    totals[0, :2] = low, high
    addresses = (array.ctypes.data for array in (values, found, totals))
    _compile()[1]((ctypes.c_int64 * len(_Job))(*addresses, len(values), threads.grain))
    above, squares, inside = totals[1:].sum(0).tolist()
    return int(above), squares, found[: int(inside)]


@cache
def _compile() -> tuple[compiler.Compiled, Any]:
    module = ir.Module()
    worker = _Scanner(module, "work", I64, I64)
    worker.emit_stretches()
    _Scanner(module, "scan").emit_whole(worker.function)
    compiled = compiler.Compiled(module)
    return compiled, compiled.function("scan", ctypes.c_void_p)


class _Scanner(Arithmetic):
    def __init__(self, module: ir.Module, name: str, *args: ir.Type) -> None:
        super().__init__(module, name, *args, POINTER)
        self.job = self.args[-1]
        self.values, self.found, self.totals, self.count, self.grain = (
            self.get(self.job, POINTER if word < _Job.COUNT else I64, word) for word in _Job
        )
        self.inside = self.variable(I64)

    def emit_whole(self, worker: ir.Function) -> None:
        """Scan every stretch, then close the gaps between their finds."""
        self.share_out(worker, self.count, self.grain, self.job)
        self.put(I64(0), self.inside)
        with self.loop(0, self.count, _STRETCH) as start:
            count = self.convert(self.get(self.totals_of(start), F64, 2), I64)
            places = [
                self.at(self.found, F32, i) for i in (self.advance(self.inside, count), start)
            ]
            size, over = self.mul(count, I64(4)), [POINTER, POINTER, I64]
            self.intrinsic("memmove", ir.VoidType(), *places, size, I1(0), over=over)
        self.ret_void()

    def emit_stretches(self) -> None:
        """Scan the stretches that start in a range of the entries."""
        begin, end, _ = self.args
        first = self.and_(self.add(begin, I64(_STRETCH - 1)), I64(-_STRETCH))
        hits = self.variable(I16, _STRETCH // LANES + 3)
        with self.loop(first, end, _STRETCH) as start:
            count = self.minimum(self.sub(self.count, start), _STRETCH)
            values = self.at(self.values, F32, start)
            totals = self.mark(values, count, hits)
            totals.append(self.collect(values, count, hits, self.at(self.found, F32, start)))
            for column, total in enumerate(totals):
                self.put(self.convert(total, F64), self.totals_of(start), column)
        self.ret_void()

    def mark(self, values: Register, count: Register, hits: Register) -> list[Register]:
        """Set a bit of `hits` for each entry inside, and total those above, with no branch."""
        low, high = (self.get(self.totals, F64, side) for side in range(2))
        above, squares = (Accumulator(self, Barrier.DOT, vector(F32)) for _ in range(2))
        self.put(I64(0), self.at(hits, I16, self.udiv(self.add(count, I64(15)), I64(LANES))))

        def body(index: Register, mask: Register) -> None:
            magnitudes = self.magnitude(self.get(values, vector(F32), index, mask))
            over = self.compare(">", magnitudes, high)
            hit = self.not_(self.or_(over, self.compare("<", magnitudes, low)))
            hit = hit if mask is None else self.and_(hit, mask)
            self.put(self.bitcast(hit, I16), hits, self.udiv(index, I64(LANES)))
            above.add([self.where(over, 1, 0), 1], None)
            squares.add([self.where(over, magnitudes, 0), magnitudes], None)

        self.each_vector(I64(0), count, body)
        return above.folded() + squares.folded()

    def collect(
        self, values: Register, count: Register, hits: Register, found: Register
    ) -> Register:
        """Copy the marked magnitudes to `found`, and return their number."""
        pending = self.variable(I64)
        self.put(I64(0), self.inside)
        with self.loop(0, count, 64) as first:
            self.put(bits := self.get(hits, I64, self.udiv(first, I64(64))), pending)
            with self.loop(0, self.ctpop(bits)):
                left = self.get(pending, I64)
                hit = self.get(values, F32, self.add(first, self.cttz(left, I1(1))))
                self.put(self.magnitude(hit), found, self.advance(self.inside, I64(1)))
                self.put(self.and_(left, self.sub(left, I64(1))), pending)
        return self.get(self.inside, I64)

    def totals_of(self, start: Register) -> Register:
        row = self.add(self.udiv(start, I64(_STRETCH)), I64(1))
        return self.at(self.totals, F64, self.mul(row, I64(3)))

    def advance(self, counter: Register, amount: Register) -> Register:
        """Add to a counter, and return what it held before."""
        before = self.get(counter, I64)
        self.put(self.add(before, amount), counter)
        return before
