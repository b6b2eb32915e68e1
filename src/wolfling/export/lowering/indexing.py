"""Reading and writing at indices that the model computes. Each index is checked as it is used."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from wolfling.export.arrays import Array, Lookup, View, full
from wolfling.export.errors import Unsupported
from wolfling.export.graph import Graph, broadcast
from wolfling.export.lowering.elementwise import choose
from wolfling.export.lowering.rules import Call, lowers
from wolfling.export.lowering.shapes import writable_copy
from wolfling.export.sizes import Shape
from wolfling.jit.values import Value, where

Selection = tuple[View, Array]
"""A view at index 0 of the indexed dimensions, and each entry's distance from there."""


def _distance(graph: Graph, table: View, dim: int, index: Array, wraps: bool) -> Array:
    """Return how far from the first entry an index points. A bad one ends the run with an error."""
    if index.dtype in (torch.bool, torch.uint8):
        raise Unsupported("with a mask, which makes a size depend on the data")
    if table.shape[dim] == 0:
        raise Unsupported("on an empty tensor")
    graph.require_inside(table)
    message = f"An index is outside the {table.shape[dim]} entries of its table, in {graph.origin}."

    def function(site: Any, index: Value, size: Value, stride: Value) -> Value:
        index = where(index < 0, index + size, index) if wraps else index
        site.require(is_inside := (index >= 0) & (index < size), message)
        return where(is_inside, index, 0) * stride

    numbers = (full((), number, torch.int64) for number in (table.shape[dim], table.strides[dim]))
    return graph.apply(function, torch.int64, index, *numbers)


def _by_indices(graph: Graph, table: View, indices: Sequence[Any], wraps: bool = True) -> Selection:
    """`table[indices]`, where None stands for a full slice."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    shape = broadcast(*(index.shape for index in given.values()))
    distances = (_distance(graph, table, dim, index, wraps) for dim, index in given.items())
    shift = reduce(lambda x, y: graph.compute(operator.add, torch.int64, x, y), distances)
    # As in NumPy, the indices' dimensions come first unless the indexed ones are neighbours.
    start = min(given) if max(given) - min(given) < len(given) else 0
    dims: list[int | None] = [dim for dim in range(table.rank) if dim not in given]
    after = len(dims) - start
    sizes = [table.shape[dim] for dim in dims if dim is not None]
    dims[start:start], sizes[start:start] = [None] * len(shape), shape
    shift = shift.pick([*[None] * start, *range(len(shape)), *[None] * after], tuple(sizes))
    return table.pick(dims, tuple(sizes)), shift


def _along(graph: Graph, table: View, dim: int, index: Array) -> Selection:
    """The entries that `gather` reads and `scatter` writes."""
    dims = [None if other == dim % table.rank else other for other in range(table.rank)]
    for size, most, other in zip(index.shape, table.shape, dims, strict=True):
        graph.require(other is None or size <= most)
    return table.pick(dims, index.shape), _distance(graph, table, dim, index, wraps=False)


def _read(selection: Selection) -> Array:
    return Lookup(selection[0].shape, selection[0].dtype, selection)


def _write(graph: Graph, selection: Selection, values: Any, accumulate: bool) -> None:
    view, shift = selection
    values = graph.cast(values, view.dtype).expand(view.shape)
    if accumulate:
        values = graph.compute(operator.add, view.dtype, _read(selection), values)
    graph.store(view, values, shift)


@lowers("index.Tensor", "_unsafe_index")
def index(call: Call, x: Array, indices: Sequence[Any]) -> Array:
    return _read(_by_indices(call.graph, call.graph.stored(x), indices))


@lowers("index_select")
def index_select(call: Call, x: Array, dim: int, index: Array) -> Array:
    indices = [*[None] * (dim % x.rank), index]
    selection = _by_indices(call.graph, call.graph.stored(x), indices, wraps=False)
    return call.graph.reshape(_read(selection), call.shape)


@lowers("embedding")
def embedding(call: Call, table: Array, tokens: Array, *_: Any) -> Array:
    return _read(_by_indices(call.graph, call.graph.stored(table), [tokens], wraps=False))


@lowers("gather")
def gather(call: Call, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return _read(_along(call.graph, call.graph.stored(x), dim, index))


@lowers("index_put", "_unsafe_index_put")
def index_put(
    call: Call, x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False
) -> Array:
    *skipped, last = indices
    if last and last.dtype == torch.bool and not any(skipped) and _is_one_number(values.shape):
        mask = last.pick([*range(last.rank), *[None] * (x.rank - len(skipped) - last.rank)])
        values = values.pick([])
        if accumulate:
            values = call.graph.compute(operator.add, x.dtype, x, values)
        return choose(call, mask, values, x)
    result = writable_copy(call, x)
    _write(call.graph, _by_indices(call.graph, result, indices), values, accumulate)
    return result


def _is_one_number(shape: Shape) -> bool:
    return all(size == 1 for size in shape)


@lowers("scatter.src", "scatter.value")
def scatter(
    call: Call, x: Array, dim: int, index: Array, values: Any, accumulate: bool = False
) -> Array:
    result = writable_copy(call, x)
    _write(call.graph, _along(call.graph, result, dim, index), values, accumulate)
    return result


@lowers("scatter_add")
def scatter_add(call: Call, x: Array, dim: int, index: Array, values: Array) -> Array:
    return scatter(call, x, dim, index, values, accumulate=True)
