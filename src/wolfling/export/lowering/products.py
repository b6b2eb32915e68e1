"""Matrix products: the choice between the dense and the sparse kernel, and their weights' forms.

The dense kernel has its outputs along the lanes, and leaves them innermost in memory. The sparse
kernel has the positions there. Each reads the other's layout, at the price of a copy at most.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wolfling.export.arrays import Array, Role, View, full
from wolfling.export.graph import Graph, broadcast
from wolfling.export.lowering.reductions import affine
from wolfling.export.lowering.rules import Call, lowers
from wolfling.export.sizes import Free, Size, hint, is_fixed, product
from wolfling.export.steps import PANEL_CHUNKS, DenseProduct, SparseProduct
from wolfling.jit.values import ceil_div
from wolfling.kernels.dense import Tile
from wolfling.kernels.sparse.job import OFFSET_UNIT, QUAD
from wolfling.kernels.sparse.pattern import Pattern
from wolfling.kernels.sparse.schedule import BUNDLE, make_schedule

SPARSE_PITCH = 4
"""The most vectors of positions in a tile of the sparse kernel."""

_SLAB_BYTES = 36 * 1024
_CACHED_BYTES = 1 << 20
_MOST_TAPS = 64
_CHUNK = 256


def dense_product(
    graph: Graph, left: Array, right: Array, batch: int, order: Sequence[int] | None = None
) -> View:
    """Multiply `(*batch, *rows, *depth)` by `(*batch, *depth, columns)`.

    Args:
        batch: How many dimensions the batch has. Along those, `right` may have the size 1.
        order: The layout of the result, which must end with the columns.
    """
    depth, columns = product(right.shape[batch:-1]), right.shape[-1]
    shape = (*left.shape[: left.rank - (right.rank - batch - 1)], columns)
    if depth == 0 or columns == 0:
        return graph.copy(full(shape, 0, torch.float32), order)
    tile = Tile.choose(graph.target, columns if is_fixed(columns) else None)
    if isinstance(right, View):
        right = right.pick(
            [d if d >= batch or right.strides[d] else None for d in range(right.rank)]
        )
    if isinstance(right, View) and (weights := right.constant) is not None:
        panels = graph.once((right, tile), lambda: graph.constant(_packed(weights, batch, tile)))
        first, panel_stride = panels.select(batch, 0), depth * tile.width
    else:
        flat = graph.reshape(right, (*right.shape[:batch], depth, columns))
        first, panel_stride = graph.along(flat, -1, overread=True), tile.width
    first = first.expand((*shape[:batch], *first.shape[batch:]))
    result = DenseProduct(shape, torch.float32, graph.stored(left), first, panel_stride, tile)
    graph.store(target := graph.allocate(shape, order=order), result)
    return target


def _packed(weights: Tensor, batch: int, tile: Tile) -> Tensor:
    """Return `(*batch, panels, depth, width)`, as `Tile.pack` would lay it out."""
    matrices = weights.flatten(batch, -2)
    padded = torch.nn.functional.pad(matrices, (0, -matrices.shape[-1] % tile.width))
    return padded.unflatten(-1, (-1, tile.width)).transpose(-2, -3).contiguous()


def is_sparse_faster(graph: Graph, weights: Tensor | None, rows: Size, groups: int = 1) -> bool:
    """Compare estimates of each kernel's cycles, for weights of `(outputs, channels, *taps)`."""
    if weights is None or not weights.numel() or math.prod(weights.shape[2:]) > _MOST_TAPS:
        return False
    lanes, rows, outputs = graph.target.lanes, max(hint(rows), 1), len(weights)
    depth, vectors = weights[0].numel(), ceil_div(rows, lanes)
    # Two multiply-adds fit in a cycle. With few rows, fetching the weights takes longer.
    fetch = lanes / (9 if weights.nbytes <= _CACHED_BYTES else 4)
    dense = groups * ceil_div(outputs // groups, lanes) * depth * max(rows / 2, fetch)
    nonzeros = int(weights.count_nonzero())
    sparse = nonzeros * (0.85 * vectors + 0.5) + 3 * vectors * (groups * depth + outputs)
    return nonzeros > 0 and sparse < dense and bool(weights.isfinite().all())


def sparse_product(graph: Graph, left: View, weights: View, groups: int = 1) -> View:
    """Multiply `(*rows, channels, *taps)` by constant weights of `(outputs, channels, *taps)`.

    `left` must allow overreading. With groups, the weights have only their own group's channels.
    """
    outputs, taps, lanes = weights.shape[0], math.prod(weights.shape[2:]), graph.target.lanes
    rank, channels = left.rank - weights.rank + 1, groups * weights.shape[1]
    shape, rows = (*left.shape[:rank], outputs), product(left.shape[:rank])
    pitch = min(ceil_div(rows, lanes), SPARSE_PITCH) if is_fixed(rows) else SPARSE_PITCH
    most = max(_SLAB_BYTES // (4 * lanes * pitch * taps), 1)
    slab = ceil_div(channels, ceil_div(channels, most))
    chunks = 2 * ceil_div(outputs, 2 * _CHUNK)  # Two threads get even shares.
    chunk = ceil_div(outputs, chunks * BUNDLE) * BUNDLE

    may_be_one_row = taps == 1 and (rows == 1 or isinstance(rows, Free)) and channels < 2**16

    def stored(arrays: Sequence[np.ndarray]) -> tuple[View, ...]:
        return tuple(graph.constant(torch.from_numpy(array)) for array in arrays)

    def constants() -> tuple[tuple[View, ...], tuple[View, ...], View]:
        """Offset 0 holds the zeros that a schedule's padding reads."""
        assert weights.constant is not None
        matrix = weights.constant.flatten(1).numpy()
        row, column = np.nonzero(matrix)
        shifted = column + row // (outputs // groups) * matrix.shape[1]
        pattern = Pattern.from_entries(row, shifted, outputs, channels * taps)
        offsets = np.arange(1, slab * taps + 1) * (4 * lanes * pitch // OFFSET_UNIT)
        for_tiles = stored(make_schedule(pattern, offsets.astype(np.int16), chunk)[0])
        for_one_row: tuple[View, ...] = ()
        if may_be_one_row and np.bincount(row).max() + QUAD <= len(row):
            offsets = np.arange(1, channels + 1).astype(np.int16)
            for_one_row = stored(make_schedule(pattern, offsets, chunk, QUAD)[0])
        return for_tiles, for_one_row, stored([matrix[row, column]])[0]

    schedule, row_schedule, values = graph.once((weights, pitch, may_be_one_row), constants)
    vectors = (1 + slab * taps + PANEL_CHUNKS * chunk) * pitch + ceil_div(1 + channels, lanes)
    scratch = graph.allocate((vectors * lanes,), role=Role.SCRATCH)
    result = SparseProduct(
        shape, torch.float32, left, schedule, row_schedule, values, chunk, slab, pitch, scratch
    )
    graph.store(target := graph.allocate(shape, order=[rank, *range(rank)]), result)
    return target


def matrix_product(graph: Graph, left: Array, right: Array) -> Array:
    """`torch.matmul`, on arrays of two dimensions or more."""
    if left.dtype != torch.float32:
        terms = (
            left.pick([*range(left.rank), None]),
            right.pick([*range(right.rank - 2), None, -2, -1]),
        )
        total = graph.reduce("sum", graph.compute(operator.mul, torch.int64, *terms), [-2], False)
        return graph.cast(total, left.dtype)
    if right.rank > 2:
        batch = broadcast(left.shape[:-2], right.shape[:-2])
        left = graph.expand(left, (*batch, *left.shape[-2:]))
        right = right.expand((*[1] * (left.rank - right.rank), *right.shape))
        return dense_product(graph, left, right, len(batch))
    weights, rows = right.move(0, 1), left.shape[:-1]
    if not is_sparse_faster(graph, getattr(weights, "constant", None), product(rows)):
        return dense_product(graph, left, right, 0)
    inner = max((dim for dim, size in enumerate(rows) if size != 1), default=0)
    if not (isinstance(left, View) and left.is_contiguous_along(inner)):
        # Several layers may read one input, as attention's three do.
        left = graph.once(left, lambda: graph.copy(left, [len(rows), *range(len(rows))]))
    return sparse_product(graph, graph.along(left, inner, overread=True), weights)


@lowers("matmul", "mm.default", "bmm.default")
def matmul(call: Call, left: Array, right: Array) -> Array:
    left = left.pick([None, 0]) if left.rank == 1 else left
    right = right.pick([0, None]) if right.rank == 1 else right
    return call.graph.reshape(matrix_product(call.graph, left, right), call.shape)


@lowers("linear")
def linear(call: Call, x: Array, weight: Array, bias: Array | None = None) -> Array:
    return affine(call.graph, matmul(call, x, weight.move(0, -1)), None, bias)


@lowers("addmm.default")
def addmm(call: Call, x: Array, left: Array, right: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    result = matmul(call, left, right)
    if beta == 0:
        return call.graph.compute(operator.mul, call.dtype, result, alpha)
    return call.graph.compute(lambda p, x, a, b: a * p + b * x, call.dtype, result, x, alpha, beta)
