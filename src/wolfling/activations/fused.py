"""Runs a format on the CPU, as generated code that reads and writes each number once.

A block is one vector, which LLVM spreads over as many registers as the processor needs.
"""

import ctypes
import math
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from wolfling.activations.formats import BLOCK, Format, noise_for
from wolfling.jit import compiler, threads, values
from wolfling.jit.function import Function
from wolfling.jit.values import F32, I1, I8, I16, I32, I64, POINTER, Value, vector
from wolfling.ops.rendering import render

_REALS, _INTEGERS = vector(F32, BLOCK), vector(I32, BLOCK)
_ELEMENTS = {torch.float32: F32, torch.bfloat16: I16, torch.bool: I8}


def takes(blocks: Tensor) -> bool:
    return blocks.is_cpu and blocks.dtype in _ELEMENTS


def encode(
    form: Format,
    blocks: Tensor,
    codes: Tensor,
    statistics: Tensor,
    constants: Sequence[float],
    seed: int,
) -> None:
    """As `in_torch.encode`, though the codes lie in another order."""
    kernel = _compile(_Worker.encode, form, blocks.dtype, len(constants))
    _launch(kernel, blocks, codes, statistics, constants, seed)


def decode(
    form: Format, blocks: Tensor, codes: Tensor, statistics: Tensor, constants: Sequence[float]
) -> None:
    """As `in_torch.decode`."""
    kernel = _compile(_Worker.decode, form, blocks.dtype, len(constants))
    _launch(kernel, blocks, codes, statistics, constants, 0)


def _launch(
    kernel: Any,
    blocks: Tensor,
    codes: Tensor,
    statistics: Tensor,
    constants: Sequence[float],
    seed: int,
) -> None:
    numbers = array("f", constants)
    addresses = [tensor.data_ptr() for tensor in (blocks, codes, statistics)]
    arguments = array("Q", [*addresses, numbers.buffer_info()[0], seed])
    grain = 4 * threads.grain // BLOCK if threads.count() > 1 else 0
    kernel(len(blocks), grain, arguments.buffer_info()[0])


@cache
def _compile(
    write_block: Callable[["_Worker", Value], None],
    form: Format,
    dtype: torch.dtype,
    constant_count: int,
) -> Any:
    """Return `kernel(block count, grain, arguments)`, which shares the blocks among threads."""
    module = ir.Module()
    worker = _Worker(module, form, dtype, constant_count)
    with worker.loop(*worker.args[:2]) as block:
        write_block(worker, block)
    worker.finish(internal=True)
    kernel = Function(module, "kernel", I64, I64, POINTER)
    kernel.share_out(worker, *kernel.args)
    kernel.finish()
    argument_types = ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
    return compiler.Compiled(module).function("kernel", *argument_types)


class _Worker(Function):
    """`worker(first block, last block, arguments)`, with the arguments that `_launch` lays out."""

    def __init__(
        self, module: ir.Module, form: Format, dtype: torch.dtype, constant_count: int
    ) -> None:
        super().__init__(module, "worker", I64, I64, POINTER)
        self.form, self.dtype = form, dtype
        words = [self.get(self.args[2], I64, index) for index in range(5)]
        self.blocks, self.codes, self.statistics, constants = (w.to(POINTER) for w in words[:4])
        self.seed = words[4].to(I32)
        self.constants = [self.get(constants, F32, index) for index in range(constant_count)]

    def encode(self, block: Value) -> None:
        form, x = self.form, self.load_numbers(block)
        statistics = []
        if form.statistics:
            extremes = _extremes(render(self, form.gauge, x, *self.constants))
            statistics = [render(self, statistic, *extremes) for statistic in form.statistics]
        for column, statistic in enumerate(statistics):
            self.put(statistic, self.statistics, block * len(statistics) + column)
        counter = self.lane_numbers(BLOCK) + ((block * BLOCK).to(I32) + self.seed)

        def formula(x: Any, counter: Any, *others: Any) -> Any:
            return form.encode(x, noise_for(counter), *others)

        self.store_codes(render(self, formula, x, counter, *statistics, *self.constants), block)

    def decode(self, block: Value) -> None:
        count = len(self.form.statistics)
        statistics = [self.get(self.statistics, F32, block * count + i) for i in range(count)]
        lanes = self.convert(0.0, _REALS)  # The first argument tells the type of a real.
        operands = lanes, self.load_codes(block), *statistics, *self.constants
        self.store_numbers(render(self, lambda _, *args: self.form.decode(*args), *operands), block)

    def load_numbers(self, block: Value) -> Value:
        stored = self.get(self.blocks, vector(_ELEMENTS[self.dtype], BLOCK), block * BLOCK)
        if self.dtype == torch.bfloat16:
            return (stored.unsigned(I32) << 16).view(_REALS)
        return stored.to(F32)

    def store_numbers(self, x: Value, block: Value) -> None:
        if self.dtype == torch.bfloat16:
            x = (x.view(_INTEGERS) + 0x8000) >> 16
        self.put(x.to(_ELEMENTS[self.dtype]), self.blocks, block * BLOCK)

    def store_codes(self, codes: Value, block: Value) -> None:
        bits, half = self.form.bits, BLOCK // 2
        if bits == 1:
            self.put(codes.to(I1).view(I64), self.codes, block)
        elif bits == 4:
            pairs = codes.shuffle(range(half)) | (codes.shuffle(range(half, BLOCK)) << 4)
            self.put(pairs.to(I8), self.codes, block * half)
        else:
            self.put(codes.to(ir.IntType(bits)), self.codes, block * BLOCK)

    def load_codes(self, block: Value) -> Value:
        bits, half = self.form.bits, BLOCK // 2
        if bits == 1:
            return self.get(self.codes, I64, block).view(vector(I1, BLOCK)).to(I32)
        if bits == 4:
            pairs = self.get(self.codes, vector(I8, half), block * half).unsigned(I32)
            return (pairs & 15).shuffle(range(BLOCK), pairs >> 4)
        return self.get(self.codes, vector(ir.IntType(bits), BLOCK), block * BLOCK).unsigned(I32)


def _extremes(x: Value) -> list[Value]:
    """Return the least and the greatest lane, or NaN twice if any lane is."""

    def merge(low: list[Value], high: list[Value]) -> list[Value]:
        return [values.minimum(low[0], high[0]), values.maximum(low[1], high[1])]

    has_nan = (x != x).any()
    return [values.where(has_nan, math.nan, extreme) for extreme in values.fold(merge, [x, x])]
