"""Machine code that sums blocks and spreads them, which torch's strided operations do slowly.

Both kernels take float32 entries as an array of `rows × width × stride`, in which blocks run along
the middle axis, and the blocks as an array of `rows × ⌈width/4⌉ × stride`.
"""

import ctypes
from collections.abc import Callable
from functools import cache

from llvmlite import ir

from wolfling.jit import compiler
from wolfling.jit.function import Function
from wolfling.jit.values import F32, I64, POINTER, Value, ceil_div, minimum, vector

_SIZE, _LANES = 4, 16
_BLOCKS, _ENTRIES = vector(F32, _LANES), vector(F32, _SIZE * _LANES)


@cache
def kernel(name: str) -> Callable[[int, int, int, int, int], None]:
    """Return `"sum"` or `"spread"`, as a function of `entries, blocks, rows, width, stride`."""
    module = ir.Module()
    {"sum": _Sum, "spread": _Spread}[name](module, name)
    return compiler.Compiled(module).function(name, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3)


class _BlockLoops(Function):
    """Goes through the blocks, a vector at a time."""

    def __init__(self, module: ir.Module, name: str) -> None:
        super().__init__(module, name, POINTER, POINTER, I64, I64, I64)
        entries, blocks, rows, width, self.stride = self.args
        blocks_in_row = ceil_div(width, _SIZE)
        with self.loop(0, rows) as row:
            row_entries = self.at(entries, F32, row * width * self.stride)
            row_blocks = self.at(blocks, F32, row * blocks_in_row * self.stride)
            with self.if_else(self.stride == 1) as (adjacent, apart):
                with adjacent:
                    self._along_row(row_entries, row_blocks, width)
                with apart, self.loop(0, blocks_in_row) as block:
                    first = self.at(row_entries, F32, _SIZE * block * self.stride)
                    size = minimum(width - _SIZE * block, _SIZE)
                    self._across_row(first, self.at(row_blocks, F32, block * self.stride), size)
        self.finish()

    def _along_row(self, entries: Value, blocks: Value, width: Value) -> None:
        def body(index: Value, mask: Value | None) -> None:
            has_block = None if mask is None else mask.shuffle(range(0, _SIZE * _LANES, _SIZE))
            pointers = self.at(entries, F32, index), self.at(blocks, F32, index // _SIZE)
            self.adjacent(*pointers, mask, has_block)

        self.each_vector(0, width, _SIZE * _LANES, body)

    def _across_row(self, entries: Value, blocks: Value, size: Value) -> None:
        def body(index: Value, mask: Value | None) -> None:
            self.apart(self.at(entries, F32, index), self.at(blocks, F32, index), size, mask)

        self.each_vector(0, self.stride, _LANES, body)

    def adjacent(
        self, entries: Value, blocks: Value, has_entry: Value | None, has_block: Value | None
    ) -> None:
        """Take a vector of blocks whose entries follow each other in memory."""

    def apart(self, entries: Value, blocks: Value, size: Value, mask: Value | None) -> None:
        """Take a vector of blocks of some size, whose entries lie `stride` apart."""


class _Sum(_BlockLoops):
    def adjacent(
        self, entries: Value, blocks: Value, has_entry: Value | None, has_block: Value | None
    ) -> None:
        loaded = self.get(entries, _ENTRIES, 0, has_entry)
        a, b, c, d = (loaded.shuffle(range(i, _SIZE * _LANES, _SIZE)) for i in range(_SIZE))
        self.put(a + b + c + d, blocks, 0, has_block)

    def apart(self, entries: Value, blocks: Value, size: Value, mask: Value | None) -> None:
        total = self.variable(0.0, _BLOCKS)
        with self.loop(0, size) as member:
            total.value += self.get(entries, _BLOCKS, member * self.stride, mask)
        self.put(total.value, blocks, 0, mask)


class _Spread(_BlockLoops):
    def adjacent(
        self, entries: Value, blocks: Value, has_entry: Value | None, has_block: Value | None
    ) -> None:
        loaded = self.get(blocks, _BLOCKS, 0, has_block)
        self.put(loaded.shuffle(i // _SIZE for i in range(_SIZE * _LANES)), entries, 0, has_entry)

    def apart(self, entries: Value, blocks: Value, size: Value, mask: Value | None) -> None:
        loaded = self.get(blocks, _BLOCKS, 0, mask)
        with self.loop(0, size) as member:
            self.put(loaded, entries, member * self.stride, mask)
