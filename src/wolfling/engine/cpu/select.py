"""`ops.cut` in one read of the tensor, where sorting or `torch.topk` takes many.

A sample brackets the threshold (as in Floyd and Rivest's selection). One pass then counts what
lies above the bracket and collects the few entries inside it, among which the search is exact.
"""

import ctypes
import math
import operator
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from wolfling import ops
from wolfling.engine.cpu import jit
from wolfling.engine.cpu.emitter import (
    F32,
    F64,
    I1,
    I64,
    LANES,
    POINTER,
    Emitter,
    Register,
    vector,
)
from wolfling.engine.cpu.kernel import CHUNK
from wolfling.engine.cpu.reductions import Accumulator

_SMALL = 16_384


def cut(x: Tensor, fraction: float) -> tuple[float, float, int, float]:
    """As `ops.cut`, for a dense tensor on the CPU."""
    values = x.detach().as_strided((x.numel(),), (1,)).numpy()
    k = ops.count_of(fraction, len(values))
    above, squares, candidates = 0, 0.0, values[:0]
    if len(values) > _SMALL and x.dtype == torch.float32:
        above, squares, candidates = _narrow(values, k)
    if not above < k <= above + len(candidates):
        above, squares, candidates = 0, 0.0, np.abs(values)
    rank = len(candidates) - (k - above)
    candidates.partition(rank)
    threshold, chosen = candidates[rank], candidates[rank:]
    ties = [int(np.count_nonzero(part == threshold)) for part in (chosen, candidates)]
    squares += float(np.square(chosen, dtype=np.float64).sum())
    return float(threshold), ties[0] / max(1, ties[1]), k, squares


def _narrow(values: np.ndarray, k: int) -> tuple[int, float, np.ndarray]:
    """Bracket the k-th magnitude, very likely. Return the count and the sum of squares of those
    above the bracket, and the ones inside it."""
    sample = np.abs(values[_positions(len(values))])
    sample.sort()
    expected = len(sample) * k / len(values)
    margin = 4 * math.sqrt(expected) + 2
    low, high = (round(len(sample) - expected + side * margin) for side in (-1, 1))
    bracket = sample[low] if low > 0 else 0, sample[high] if high < len(sample) else math.inf
    found, totals = np.empty(len(values), np.float32), (ctypes.c_double * 3)()
    _scan()[1](values.ctypes.data, len(values), *bracket, found.ctypes.data, totals)
    return int(totals[0]), totals[1], found[: int(totals[2])]


@cache
def _positions(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).integers(count, size=round(count ** (2 / 3) / 3)))


@cache
def _scan() -> tuple[jit.Compiled, Any]:
    module = ir.Module()
    emit = Emitter(module, "scan", POINTER, I64, F32, F32, POINTER, POINTER)
    values, count, low, high, found, totals = emit.args
    above, inside, pending = (emit.variable(I64) for _ in range(3))
    emit.put(I64(0), above)
    emit.put(I64(0), inside)
    squares = Accumulator(emit, ops.dot, F64)

    def increase(counter: Register, amount: Register) -> None:
        emit.put(emit.add(emit.get(counter, I64), amount), counter)

    def bits(lanes: Register) -> Register:
        return emit.zext(emit.bitcast(lanes, ir.IntType(LANES)), I64)

    def body(index: Register, mask: Register) -> None:
        magnitudes = emit.emit_abs(emit.get(values, vector(F32), index, mask))
        over = emit.apply(operator.gt, magnitudes, high)
        hits = emit.not_(emit.or_(over, emit.apply(operator.lt, magnitudes, low)))
        hits = bits(hits if mask is None else emit.and_(hits, mask))
        increase(above, emit.ctpop(bits(over)))
        recent.add([emit.emit_where(over, magnitudes, 0), magnitudes], None)
        emit.put(hits, pending)
        with emit.loop(0, emit.ctpop(hits)):
            left = emit.get(pending, I64)
            hit = emit.get(values, F32, emit.add(index, emit.cttz(left, I1(1))))
            emit.put(emit.emit_abs(hit), found, emit.get(inside, I64))
            increase(inside, I64(1))
            emit.put(emit.and_(left, emit.sub(left, I64(1))), pending)

    with emit.loop(0, count, CHUNK) as start:
        recent = Accumulator(emit, ops.dot, vector(F32))
        emit.each_vector(start, emit.emit_minimum(emit.add(start, I64(CHUNK)), count), body)
        squares.merge([emit.convert(recent.folded()[0], F64)])
    for place, total in enumerate([emit.get(above, I64), *squares.folded(), emit.get(inside, I64)]):
        emit.put(emit.convert(total, F64), totals, place)
    emit.ret_void()
    compiled = jit.Compiled(module)
    pointer, number = ctypes.c_void_p, ctypes.c_float
    return compiled, compiled.function(
        "scan", pointer, ctypes.c_int64, number, number, pointer, pointer
    )
