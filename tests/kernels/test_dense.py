"""The dense product, against NumPy in float64."""

import ctypes
from functools import cache

import numpy as np
import pytest

from wolfling import jit, ops

if not jit.available():
    pytest.skip("needs generated kernels", allow_module_level=True)

from llvmlite import ir

from wolfling.jit.compiler import Compiled
from wolfling.jit.function import Function
from wolfling.jit.values import F32, I64, POINTER
from wolfling.kernels.dense import Matrix, Tile
from wolfling.ops.rendering import render


@cache
def compiled(tile, exact_rows):
    """`max(left @ right, -1)` with every size and stride given at run time."""
    module = ir.Module()
    f = Function(module, "product", *[POINTER] * 4, *[I64] * 9)
    left, right, room, out, rows, depth, columns, *strides, part, parts = f.args
    panels = tile.packed(room, depth)
    tile.pack(f, Matrix(right, *strides[2:]), depth, columns, panels)

    def ending(sums, row, column, mask):
        place = f.at(out, F32, row * columns + column)
        before = f.get(place, sums.type, 0, mask)
        f.put(render(f, lambda x, y: ops.maximum(x, -1) + y, sums, before), place, 0, mask)

    shape = rows, depth, columns
    tile.multiply(f, Matrix(left, *strides[:2]), panels, shape, ending, (part, parts), exact_rows)
    f.finish()
    return Compiled(module).function("product", *[ctypes.c_int64] * 13)


@pytest.mark.parametrize(
    ("tile", "exact_rows"), [(Tile(6, 4, 16), False), (Tile(6, 2, 8), True), (Tile(8, 3, 4), False)]
)
def test_each_entry_is_computed_once_at_any_size_layout_and_number_of_parts(tile, exact_rows):
    random = np.random.default_rng(0)
    for _ in range(40):
        rows, columns = random.choice([1, 5, 6, 16, 49, 65, 130, 301], 2)
        depth, parts = random.choice([1, 7, 64, 769, 1600]), random.integers(1, 5)
        left, right = (
            np.asarray(random.standard_normal(shape), np.float32, order=random.choice(["C", "F"]))
            for shape in ((rows, depth), (depth, columns))
        )
        room = np.full(depth * (columns + tile.width), np.nan, np.float32)
        out = np.zeros((rows + 1, columns), np.float32)
        addresses = [array.ctypes.data for array in (left, right, room, out)]
        strides = [stride // 4 for stride in (*left.strides, *right.strides)]
        for part in range(parts):
            compiled(tile, exact_rows)(*addresses, rows, depth, columns, *strides, part, parts)
        expected = np.maximum(left.astype(float) @ right, -1)
        np.testing.assert_allclose(out[:-1], expected, atol=1e-5 * depth**0.5)
        assert not out[-1].any()
