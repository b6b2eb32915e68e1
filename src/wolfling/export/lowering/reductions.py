"""Reductions, and the norms and softmax that are made of them."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from wolfling import ops
from wolfling.export.arrays import Array, full, positions
from wolfling.export.graph import Graph
from wolfling.export.lowering.formulas import exp, log
from wolfling.export.lowering.rules import Call, lowers
from wolfling.export.sizes import Size, product
from wolfling.jit.values import Value, where

Dims = Sequence[int] | int | None


def _listed(x: Array, dims: Dims) -> list[int]:
    """torch takes no dimensions to mean all of them."""
    if x.rank and isinstance(dims, int):
        return [dims]
    return list(dims if x.rank and isinstance(dims, Sequence) and dims else range(x.rank))


def reduce(
    kind: str, call: Call, x: Array, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    wide = torch.float32 if call.dtype.is_floating_point else torch.int64
    operand = call.graph.cast(call.graph.cast(x, call.dtype), wide)
    return call.graph.cast(call.graph.reduce(kind, operand, _listed(x, dims), keepdim), call.dtype)


lowers("sum")(partial(reduce, "sum"))
lowers("prod")(partial(reduce, "prod"))
lowers("amax", "max.default", "any")(partial(reduce, "max"))
lowers("amin", "min.default", "all")(partial(reduce, "min"))


def average(graph: Graph, x: Array, dims: Sequence[int], keep: bool = True, less: Any = 0) -> Array:
    total = graph.reduce("sum", graph.cast(x, torch.float32), dims, keep)
    return graph.formula(operator.truediv, total, product(x.shape[dim] for dim in dims) - less)


def _moments(graph: Graph, x: Array, dims: Sequence[int], correction: Any = 0) -> list[Array]:
    """Return the mean and the variance. Two passes keep the digits that one would lose."""
    mean = graph.stored(average(graph, x, dims))
    squares = graph.formula(lambda x, mean: (x - mean) ** 2, x, mean)
    return [mean, average(graph, squares, dims, less=correction)]


@lowers("mean")
def mean(call: Call, x: Array, dims: Dims = None, keepdim: bool = False, **_: Any) -> Array:
    return average(call.graph, x, _listed(x, dims), keepdim)


@lowers("var_mean.correction")
def variance_and_mean(
    call: Call, x: Array, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> list[Array]:
    correction = 1 if correction is None else correction
    moments = _moments(call.graph, call.graph.stored(x), _listed(x, dims), correction)
    return [call.graph.reshape(moment, call.shape) for moment in reversed(moments)]


@lowers("var.correction")
def variance(call: Call, x: Array, dims: Dims = None, **options: Any) -> Array:
    return variance_and_mean(call, x, dims, **options)[0]


def _standardised(graph: Graph, x: Array, dims: Sequence[int], eps: float) -> list[Array]:
    """Return `(x − mean)·scale`, the mean and the scale."""
    x = graph.stored(x)
    mean, variance = _moments(graph, x, dims)
    scale = graph.stored(graph.formula(lambda variance: 1 / ops.sqrt(variance + eps), variance))
    return [graph.formula(lambda x, mean, scale: (x - mean) * scale, x, mean, scale), mean, scale]


def affine(graph: Graph, x: Array, gain: Array | None, bias: Array | None, dim: int = -1) -> Array:
    """Return `x·gain + bias`, where those end at the dimension `dim` of x."""
    given = [
        part.pick([*range(part.rank), *[None] * (x.rank - 1 - dim % x.rank)])
        for part in (gain, bias)
        if part is not None
    ]
    if len(given) == 2:
        return graph.formula(lambda x, gain, bias: x * gain + bias, x, *given)
    return graph.formula(operator.mul if gain else operator.add, x, *given) if given else x


@lowers("native_layer_norm")
def layer_norm(
    call: Call, x: Array, shape: Sequence[Size], gain: Any, bias: Any, eps: float
) -> list[Array]:
    y, *statistics = _standardised(call.graph, x, range(-len(shape), 0), eps)
    return [affine(call.graph, y, gain, bias), *statistics]


@lowers("native_group_norm")
def group_norm(call: Call, x: Array, gain: Any, bias: Any, *numbers: Any) -> list[Array]:
    graph, (*_, groups, eps) = call.graph, numbers
    grouped = graph.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    _, *statistics = _standardised(
        graph, stored := graph.stored(grouped), range(2, x.rank + 1), eps
    )
    # With a mean and a scale for each channel, the groups need not be split from the channels.
    channels = (*grouped.shape[:3], *[1] * (x.rank - 2))
    mean, scale = (
        graph.reshape(part.expand(channels), (*x.shape[:2], *channels[3:])) for part in statistics
    )
    x = graph.reshape(stored, x.shape)
    y = graph.formula(lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
    return [affine(graph, y, gain, bias, 1), *(part.pick([0, 1]) for part in statistics)]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call, x: Array, gain: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float
) -> list[Array]:
    graph, parts = call.graph, (gain, bias, mean, variance)
    known: list[Any] = [getattr(part, "constant", None) for part in parts]
    if all(tensor is not None for tensor in known):
        gain, bias, mean, variance = (tensor.double() for tensor in known)
        scale = gain * (variance + eps).rsqrt()
        return [affine(graph, x, graph.constant(scale), graph.constant(bias - mean * scale), 1)]
    scale = graph.stored(graph.formula(lambda variance: 1 / ops.sqrt(variance + eps), variance))
    y = affine(graph, x, scale, graph.formula(lambda mean, scale: -mean * scale, mean, scale), 1)
    return [affine(graph, y, gain, bias, 1)]


@lowers("_native_batch_norm_legit.no_stats")
def instance_norm(call: Call, x: Array, gain: Any, bias: Any, *options: Any) -> list[Array]:
    y, *_ = _standardised(call.graph, x, [0, *range(2, x.rank)], options[-1])
    return [affine(call.graph, y, gain, bias, 1)]


def _below_peak(graph: Graph, x: Array, dim: int) -> Array:
    x = graph.stored(x)
    return graph.formula(operator.sub, x, graph.reduce("max", x, [dim]))


@lowers("_softmax")
def softmax(call: Call, x: Array, dim: int, _: bool) -> Array:
    graph = call.graph
    weights = graph.stored(graph.formula(exp, _below_peak(graph, x, dim)))
    inverse = graph.formula(lambda total: 1 / total, graph.reduce("sum", weights, [dim]))
    return graph.formula(operator.mul, weights, inverse)


@lowers("_log_softmax")
def log_softmax(call: Call, x: Array, dim: int, _: bool) -> Array:
    graph = call.graph
    shifted = _below_peak(graph, x, dim)
    total = graph.reduce("sum", graph.formula(exp, shifted), [dim])
    return graph.formula(operator.sub, shifted, graph.formula(log, total))


def _best(graph: Graph, kind: str, x: Array, dim: int, allowed: Array | None = None) -> list[Array]:
    """Return the largest or least allowed entry along a dimension, and its first index."""
    allowed = allowed or full(x.shape, True, torch.bool)
    most = math.inf if x.dtype.is_floating_point else 2**63 - 1
    worst = -most if kind == "max" else most
    candidates = graph.apply(lambda site, ok, x: where(ok, x, worst), x.dtype, allowed, x)
    best = graph.reduce(kind, candidates, [dim])

    def index_if_best(site: Any, ok: Value, x: Value, best: Value, index: Value) -> Value:
        return where(ok & ((x == best) | (x != x)), index, 2**63 - 1)

    indices = graph.apply(index_if_best, torch.int64, allowed, x, best, positions(x.shape, dim))
    return [best, graph.reduce("min", indices, [dim])]


def _widened(graph: Graph, x: Array) -> Array:
    return graph.cast(graph.stored(x), x.dtype if x.dtype.is_floating_point else torch.int64)


def extreme(kind: str, call: Call, x: Array, dim: int, keepdim: bool = False) -> list[Array]:
    best, index = _best(call.graph, kind, _widened(call.graph, x), dim)
    return [call.graph.reshape(y, call.shape) for y in (call.graph.cast(best, x.dtype), index)]


def argument(kind: str, call: Call, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    if dim is None:
        x, dim = call.graph.reshape(x, (product(x.shape),)), 0
    return extreme(kind, call, x, dim)[1]


for _kind in ("max", "min"):
    lowers(f"{_kind}.dim")(partial(extreme, _kind))
    lowers(f"arg{_kind}")(partial(argument, _kind))


@lowers("topk")
def top(
    call: Call, x: Array, k: Size, dim: int = -1, largest: bool = True, _: bool = True
) -> list[Array]:
    """Take the best entry that is left, k times."""
    graph, x = call.graph, _widened(call.graph, x)
    results = [graph.allocate(call.shape, dtype) for dtype in (x.dtype, torch.int64)]
    left = graph.allocate(x.shape, torch.bool, x.natural_order())
    graph.store(left, full(x.shape, True, torch.bool))
    with graph.repeat(k) as turn:
        found = _best(graph, "max" if largest else "min", x, dim, left)
        for result, part in zip(results, found, strict=True):
            graph.store(result.narrow(dim, turn, 1), part)
        operands = left, positions(x.shape, dim), found[1]
        graph.store(left, graph.apply(lambda _, ok, i, j: ok & (i != j), torch.bool, *operands))
    return [graph.cast(results[0], call.dtype), results[1]]


@lowers("cumsum")
def cumulative_sum(call: Call, x: Array, dim: int, dtype: Any = None) -> Array:
    graph, dim = call.graph, dim % x.rank
    terms, length = graph.stored(graph.cast(x, call.dtype)), x.shape[dim]
    sums = graph.allocate((*x.shape[:dim], length + 1, *x.shape[dim + 1 :]), call.dtype)
    graph.store(start := sums.select(dim, 0), full(start.shape, 0, call.dtype))
    with graph.repeat(length) as turn:
        pair = sums.select(dim, turn), terms.select(dim, turn)
        graph.store(sums.select(dim, turn + 1), graph.compute(operator.add, call.dtype, *pair))
    return sums.narrow(dim, 1, length)
