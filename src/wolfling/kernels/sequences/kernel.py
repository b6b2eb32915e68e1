"""The generated code that goes through the instructions of some sequences."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir

from wolfling.jit.compiler import Compiled
from wolfling.jit.function import Function
from wolfling.jit.target import Target, host
from wolfling.jit.values import (
    F32,
    F64,
    I8,
    I64,
    POINTER,
    Value,
    fma,
    fold,
    maximum,
    minimum,
    vector,
    where,
)
from wolfling.kernels.dense import Matrix, Tile
from wolfling.kernels.sequences.recording import (
    INSTRUCTION_BYTES,
    LANES,
    Code,
    Instruction,
    Memory,
    View,
)
from wolfling.kernels.sequences.words import TASK_WORDS, Header
from wolfling.kernels.transposing import transposed

_FLOATS = vector(F32, LANES)
_INSTRUCTION, _PARTS = len(Memory), len(Memory) + 1
"""A *frame* holds the address of each kind of memory, then the instruction's, then its parts."""


@cache
def compiled() -> Callable[[int], None]:
    """Return `run(address)`, for the address of a `Header` that its tasks follow."""
    return Compiled(write_module(host()), light=True).function("run", ctypes.c_void_p)


def write_module(target: Target) -> ir.Module:
    module = ir.Module("sequences")
    worker = _write_worker(module, _write_execute(module, target))
    f = Function(module, "run", POINTER)
    workers = f.get(f.args[0], I64, Header.WORKERS)
    f.share_out(worker, workers, where(workers > 1, 1, 0), f.args[0])
    f.finish()
    return module


def _write_worker(module: ir.Module, execute: Function) -> Function:
    """Each worker takes the next task that is left, and runs it in its own scratch memory."""
    f = Function(module, "worker", I64, I64, POINTER)
    worker, _, header = f.args
    frame, parts = f.array(I64, _PARTS + 1), f.get(header, I64, Header.PARTS)
    size = f.get(header, I64, Header.SCRATCH_FLOATS)
    f.put(f.at(f.get(header, POINTER, Header.SCRATCH), F32, worker * size), frame, Memory.SCRATCH)
    f.put(parts, frame, _PARTS)
    number = f.variable(0)

    def takes_a_task() -> Value:
        number.value = f.fetch_add(f.at(header, I64, Header.NEXT_TASK), f.convert(1, I64))
        return number.value < f.get(header, I64, Header.TASKS)

    with f.loop_while(takes_a_task):
        task = f.at(header, I64, len(Header) + number.value * TASK_WORDS)
        table, length, source, result = (f.get(task, I64, word) for word in range(TASK_WORDS))
        f.put(source, frame, Memory.INPUT)
        f.put(result, frame, Memory.OUTPUT)
        with f.loop(0, length, INSTRUCTION_BYTES) as offset:
            f.put(f.at(table.to(POINTER), I8, offset), frame, _INSTRUCTION)
            f.share_out(execute, parts, where(parts > 1, 1, 0), frame)
    return f.finish(internal=True)


def _write_execute(module: ir.Module, target: Target) -> Function:
    """`execute(begin, end, frame)` carries out some of the parts of one instruction."""
    f = Function(module, "execute", I64, I64, POINTER)
    begin, end, frame = f.args
    one, parts = _read_instruction(f, frame), f.get(frame, I64, _PARTS)
    with f.if_then(one.code == Code.PRODUCT), f.loop(begin, end) as part:
        _write_product(f, Tile.choose(target, 2 * LANES), one, (part, parts))
    with f.if_then(one.code == Code.COPY):
        _write_copy(f, target.lanes, one, one.rows * begin // parts, one.rows * end // parts)
    with f.if_then((one.code == Code.NORMALIZE) & (begin == 0)):
        _write_normalize(f, one)
    return f.finish(internal=True)


def _read_instruction(f: Function, frame: Value) -> Any:
    """Load an instruction's fields, with a `Matrix` in place of each view."""
    address = f.get(frame, POINTER, _INSTRUCTION)
    words = iter(range(INSTRUCTION_BYTES // 8))

    def read_matrix() -> Any:
        view = View._make(f.get(address, I64, next(words)) for _ in View._fields)
        start = f.at(f.get(frame, POINTER, view.memory), F32, view.offset)
        return Matrix(start, view.row_stride, view.column_stride)

    integers = [f.get(address, I64, next(words)) for _ in range(4)]
    matrices = [read_matrix() for _ in range(4)]
    numbers = [f.get(address, F64, word).to(F32) for word in words]
    return Instruction._make([*integers, *matrices, *numbers])


def _write_product(f: Function, tile: Tile, one: Any, part: tuple[Value, Value]) -> None:
    """Every matrix but the left has padded rows, so no vector needs a mask."""

    def ending(sums: Value, row: Value, column: Value, mask: Value | None) -> None:
        if mask is None:
            addend = f.get(one.addend.pointer, sums.type, row * one.addend.row_stride + column)
            total = where(one.beta == 0, 0.0, one.beta * addend)
            total += where(f.lane_numbers(tile.lanes) == row - column, one.gamma, 0.0)
            total = fma(one.alpha, sums, total)
            f.put(total, one.target.pointer, row * one.target.row_stride + column)

    shape = one.rows, one.depth, one.columns & -LANES
    tile.multiply(f, one.left, tile.in_place(one.right), shape, ending, part)


def _write_copy(f: Function, lanes: int, one: Any, top: Value, bottom: Value) -> None:
    """Copy squares of `lanes` a side through the stack. One of the source's strides is 1."""
    source, target, floats = one.left, one.target, vector(F32, lanes)
    square, numbers = f.array(floats, lanes), f.lane_numbers(lanes)
    is_straight = source.column_stride == 1
    stride = where(is_straight, source.row_stride, source.column_stride)

    with f.loop(top, bottom, lanes) as row, f.loop(0, one.columns, lanes) as column:
        rows, columns = minimum(bottom - row, lanes), one.depth - column
        corner = f.at(source.pointer, F32, row * source.row_stride + column * source.column_stride)
        lines, length = where(is_straight, rows, columns), where(is_straight, columns, rows)
        with f.loop(0, lanes) as line:
            mask = numbers < where(line < lines, length, 0)
            f.put(f.get(corner, floats, line * stride, mask), square, line * lanes)
        with f.if_then(~is_straight):
            vectors = [f.get(square, floats, i * lanes) for i in range(lanes)]
            for i, turned in enumerate(transposed(vectors)):
                f.put(turned, square, i * lanes)
        with f.loop(0, rows) as line:
            index, mask = (row + line) * target.row_stride + column, numbers < one.columns - column
            f.put(one.alpha * f.get(square, floats, line * lanes), target.pointer, index, mask)


def _write_normalize(f: Function, one: Any) -> None:
    gram, x, side = one.target, one.left, one.depth
    least, is_tight, ridge = one.alpha, one.beta != 0, one.gamma

    trace = f.variable(0, F32)
    with f.loop(0, side) as row:
        trace.value += f.get(gram.pointer, F32, row * (gram.row_stride + 1))
    squared_norm = maximum(trace.value, least)

    squares = f.variable(0, _FLOATS)
    with f.loop(0, side * is_tight) as row, f.loop(0, one.columns, LANES) as column:
        entries = f.get(gram.pointer, _FLOATS, row * gram.row_stride + column) / squared_norm
        squares.value = fma(entries, entries, squares.value)
    (total,) = fold(lambda low, high: [low[0] + high[0]], [squares.value])
    # No Gram matrix of trace 1 has a smaller norm than the floor here. It also replaces a NaN.
    rest = maximum(1 / side.to(F32), total).math("sqrt")
    squared_norm *= where(is_tight, rest, 1.0)

    with f.loop(0, side) as row, f.loop(0, one.columns, LANES) as column:
        index = row * gram.row_stride + column
        entries = f.get(gram.pointer, _FLOATS, index) / squared_norm
        entries = where(entries == entries, entries, 0.0)  # A matrix too large to square gives 0.
        diagonal = where(f.lane_numbers(LANES) == row - column, ridge, 0.0)
        f.put(entries + diagonal, gram.pointer, index)
    factor = 1 / squared_norm.math("sqrt")
    with f.loop(0, one.rows) as row, f.loop(0, one.columns, LANES) as column:
        index = row * x.row_stride + column
        f.put(factor * f.get(x.pointer, _FLOATS, index), x.pointer, index)
