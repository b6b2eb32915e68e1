"""Convolutions and pooling, in any number of dimensions.

Each pads its input once, and reads it through a view whose last dimensions run through a window.
A convolution is then a matrix product. Pooling and a depthwise convolution are reductions.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch.nn import functional

from wolfling.export.arrays import Array, View, full
from wolfling.export.errors import Unsupported
from wolfling.export.graph import Graph
from wolfling.export.lowering.products import dense_product, is_sparse_faster, sparse_product
from wolfling.export.lowering.reductions import affine, average
from wolfling.export.lowering.rules import Call, lowers
from wolfling.export.lowering.shapes import fixed
from wolfling.export.sizes import Size, product, simplified


class Sliding(NamedTuple):
    """How windows slide along one dimension. There are `count` of them."""

    count: Size
    size: Size
    stride: Size
    padding: Size
    dilation: int = 1

    def margins(self, length: Size) -> tuple[Size, Size]:
        """Return the padding before and after an input, as far as any window reaches."""
        reach = (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1
        return self.padding, simplified(sympy.Max(reach - self.padding - length, 0))


def _slidings(counts: Sequence[Size], *options: Sequence[Size]) -> list[Sliding]:
    """One number in an option stands for every dimension."""
    spread = (list(option) * (len(counts) // len(option)) for option in options)
    return [Sliding(*numbers) for numbers in zip(counts, *spread, strict=True)]


def _padded(
    graph: Graph,
    x: Array,
    slidings: Sequence[Sliding],
    number: float = 0,
    order: Sequence[int] | None = None,
) -> View:
    """Store x in the workspace with its padding, unless it lies there already as it should."""
    dims = range(x.rank - len(slidings), x.rank)
    margins = {dim: s.margins(x.shape[dim]) for dim, s in zip(dims, slidings, strict=True)}
    if all(margin == (0, 0) for margin in margins.values()):
        if order is None:
            return graph.stored(x)
        if isinstance(x, View) and x.is_temporary and x.is_contiguous_along(order[-1]):
            return x
    return graph.pad(x, margins, number, order)


def _windows(x: View, slidings: Sequence[Sliding]) -> View:
    for dim, s in enumerate(slidings, x.rank - len(slidings)):
        x = x.windows(dim, s.count, s.stride, s.size, s.dilation)
    return x


@lowers("convolution")
def convolution(
    call: Call,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    fixed(*weight.shape, groups)
    slidings = _slidings(call.shape[2:], weight.shape[2:], stride, padding, dilation)
    convolve = _transposed if transposed else _convolved
    return affine(call.graph, convolve(call.graph, x, weight, slidings, groups), None, bias, 1)


def _convolved(
    graph: Graph, x: Array, weight: Any, slidings: Sequence[Sliding], groups: int
) -> Array:
    space, outputs = range(2, x.rank), weight.shape[0]
    taps = range(x.rank, x.rank + len(space))
    counts = [sliding.count for sliding in slidings]
    if groups == outputs == x.shape[1] > 1:
        windows = _windows(_padded(graph, x, slidings), slidings)
        kernels = graph.along(weight, 0).pick([0, *[None] * len(space), *space])
        return graph.reduce("sum", graph.formula(operator.mul, windows, kernels), taps, keep=False)

    rows = product((x.shape[0], *counts))
    if is_sparse_faster(graph, getattr(weight, "constant", None), rows, groups):
        windows = _windows(_padded(graph, x, slidings, order=[1, 0, *space]), slidings)
        return sparse_product(graph, windows.pick([0, *space, 1, *taps]), weight, groups).move(
            -1, 1
        )

    has_taps = any(sliding.size > 1 or sliding.padding for sliding in slidings)
    padded = _padded(graph, x, slidings, order=[0, *space, 1] if has_taps else None)
    windows = _windows(padded, slidings).pick([0, *space, *taps, 1])
    left = graph.reshape(windows, (*windows.shape[:-1], groups, weight.shape[1])).move(-2, 0)
    kernels = weight.pick([*space, 1, 0])
    right = graph.reshape(kernels, (*kernels.shape[:-1], groups, outputs // groups)).move(-2, 0)
    result = dense_product(graph, left, right, 1, order=[*range(1, x.rank), 0, x.rank])
    return graph.reshape(result.move(0, -2), (x.shape[0], *counts, outputs)).move(-1, 1)


def _transposed(
    graph: Graph, x: Array, weight: Any, slidings: Sequence[Sliding], groups: int
) -> Array:
    """Outputs that are a stride apart come from one plain convolution, so do all those at once."""
    if (kernels := getattr(weight, "constant", None)) is None:
        raise Unsupported("when it is transposed and its weights are computed")
    rank, strides = len(slidings), [s.stride for s in slidings]
    taps = [-(-((s.size - 1) * s.dilation + 1) // s.stride) for s in slidings]
    spread = kernels.new_zeros(*kernels.shape[:2], *map(operator.mul, taps, strides))
    spread[(..., *(slice(0, s.size * s.dilation, s.dilation) for s in slidings))] = kernels
    pairs = [size for pair in zip(taps, strides, strict=True) for size in pair]
    # From (group, input, output, tap, phase, tap, ...) to (group, *phases, output, input, *taps).
    split = spread.view(groups, -1, kernels.shape[1], *pairs)
    tap_dims, phase_dims = (range(first, 3 + 2 * rank, 2) for first in (3, 4))
    plain = split.flip(*tap_dims).permute(0, *phase_dims, 2, 1, *tap_dims).flatten(0, rank + 1)

    steps = [
        Sliding(
            length + count - 1 + (s.stride > 1 or s.dilation > 1) * s.dilation, count, 1, count - 1
        )
        for length, count, s in zip(x.shape[2:], taps, slidings, strict=True)
    ]
    y = _convolved(graph, x, graph.constant(plain), steps, groups)
    y = graph.reshape(y, (y.shape[0], groups, *strides, kernels.shape[1], *y.shape[2:]))
    woven = [dim for i in range(rank) for dim in (rank + 3 + i, 2 + i)]
    lengths = [step.count * stride for step, stride in zip(steps, strides, strict=True)]
    y = graph.reshape(
        y.pick([0, *woven, 1, rank + 2]), (x.shape[0], *lengths, groups * kernels.shape[1])
    )
    for dim, sliding in enumerate(slidings, 1):
        y = y.narrow(dim, sliding.padding, sliding.count)
    return y.move(-1, 1)


def _pooled(graph: Graph, kind: str, padded: View, slidings: Sequence[Sliding]) -> View:
    return graph.reduce(kind, _windows(padded, slidings), range(-len(slidings), 0), keep=False)


def _max_pool(
    rank: int,
    call: Call,
    x: Array,
    size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Array]:
    slidings = _slidings(call.shape[-rank:], size, stride or size, padding, dilation)
    padded = _padded(call.graph, call.graph.cast(x, torch.float32), slidings, -math.inf)
    return [call.graph.cast(_pooled(call.graph, "max", padded, slidings), call.dtype)]


def _average_pool(
    rank: int,
    call: Call,
    x: Array,
    size: Sequence[Size],
    stride: Sequence[Size] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: Any = None,
) -> Array:
    graph, slidings = call.graph, _slidings(call.shape[-rank:], size, stride or size, padding)
    totals = _pooled(graph, "sum", _padded(graph, x, slidings), slidings)
    if divisor is None and not ceil_mode and (count_include_pad or not any(padding)):
        divisor = product(sliding.size for sliding in slidings)
    elif divisor is None:  # Pool ones, to count what each window holds.
        lengths = x.shape[-rank:]
        if count_include_pad:
            lengths = tuple(n + 2 * s.padding for n, s in zip(lengths, slidings, strict=True))
            slidings = [sliding._replace(padding=0) for sliding in slidings]
        ones = _padded(graph, full(lengths, 1, torch.float32), slidings)
        divisor = _pooled(graph, "sum", ones, slidings)
    return graph.formula(operator.truediv, totals, divisor)


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, x: Array, counts: Sequence[Size]) -> Array:
    """Average one dimension at a time. Uneven windows are a product with a matrix of weights."""
    graph = call.graph
    for dim, count in enumerate(counts, x.rank - len(counts)):
        length = x.shape[dim]
        if count == 1:
            x = average(graph, x, [dim])
            continue
        fixed(length, count)
        if length % count == 0:
            size = length // count
            x = average(graph, graph.stored(x).windows(dim, count, size, size), [-1], keep=False)
        else:
            weights = functional.adaptive_avg_pool1d(torch.eye(length), count)
            x = dense_product(graph, x.move(dim, -1), graph.constant(weights), 0).move(-1, dim)
    return x
