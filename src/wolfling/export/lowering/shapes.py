"""Operations that make arrays, or only move their entries."""

from collections.abc import Sequence
from typing import Any

import sympy

from wolfling.export.arrays import Array, View, full, positions
from wolfling.export.errors import Unsupported
from wolfling.export.lowering.rules import Call, lowers
from wolfling.export.sizes import Shape, Size, hint, is_fixed, simplified


@lowers("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "convert_element_type")
def convert(call: Call, x: Array, *_: Any, **options: Any) -> Array:
    return call.graph.cast(x, call.dtype)


@lowers("copy")
def copy(call: Call, _: Array, source: Any, non_blocking: bool = False) -> Array:
    return call.graph.expand(call.graph.cast(source, call.dtype), call.shape)


@lowers("full", "full_like")
def fill(call: Call, _: Any, number: Any, **options: Any) -> Array:
    return full(call.shape, number, call.dtype)


@lowers("scalar_tensor")
def scalar(call: Call, number: Any, **options: Any) -> Array:
    return full((), number, call.dtype)


@lowers("empty", "empty_strided", "empty_permuted", "empty_like")
def empty(call: Call, *_: Any, **options: Any) -> Array:
    return full(call.shape, 0, call.dtype)


@lowers("arange.start_step")
def arange(call: Call, start: Any, _: Any, step: Any = 1, **options: Any) -> Array:
    index = positions(call.shape, 0)
    return call.graph.compute(lambda i, a, b: a + i * b, call.dtype, index, start, step)


@lowers("iota")
def iota(call: Call, length: Size, *, start: Size, step: Size, **options: Any) -> Array:
    return arange(call, start, length, step)


@lowers("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def reshape(call: Call, x: Array, *_: Any) -> Array:
    return call.graph.reshape(x, call.shape)


@lowers("expand")
def expand(call: Call, x: Array, *_: Any, implicit: bool = False) -> Array:
    return call.graph.expand(x, call.shape)


@lowers("permute")
def permute(call: Call, x: Array, dims: Sequence[int]) -> Array:
    return x.pick(dims)


@lowers("select.int")
def select(call: Call, x: Array, dim: int, index: Size) -> Array:
    index = index + x.shape[dim] if hint(index) < 0 else index
    call.graph.require(index >= 0)
    call.graph.require(index < x.shape[dim])
    return x.select(dim, index)


@lowers("slice.Tensor")
def narrow(
    call: Call, x: Array, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Array:
    return x.narrow(dim, _first_index(start, x.shape[dim]), call.shape[dim], step)


def _first_index(start: Size, size: Size) -> Size:
    """Where a slice starts, as in Python. A start past the end leaves the slice empty."""
    if start is None or hint(start) >= 0:
        return start or 0
    return simplified(sympy.Max(size + start, 0))


@lowers("split_with_sizes")
def split(call: Call, x: Array, sizes: Sequence[Size], dim: int = 0) -> list[Array]:
    x = call.graph.cheap(x)
    return [x.narrow(dim, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@lowers("flip", "rev")
def flip(call: Call, x: Array, dims: Sequence[int]) -> Array:
    for dim in dims:
        x = x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers("unfold")
def unfold(call: Call, x: Array, dim: int, size: Size, step: Size) -> Array:
    dim %= x.rank
    return call.graph.cheap(x).windows(dim, call.shape[dim], step, size)


@lowers("diagonal")
def diagonal(call: Call, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    view = call.graph.stored(x)
    others = [dim for dim in range(x.rank) if dim not in (dim1 % x.rank, dim2 % x.rank)]
    down, across = view.strides[dim1], view.strides[dim2]
    strides = (*(view.strides[dim] for dim in others), down + across)
    start = view.offset + max(offset, 0) * across + max(-offset, 0) * down
    return View(call.shape, x.dtype, view.buffer, strides, start).expand(call.shape)


@lowers("as_strided")
def restride(call: Call, x: Array, _: Shape, strides: Shape, offset: Size = None) -> Array:
    """Lay the entries out as torch has them, since the strides refer to that."""
    *given, start = call.torch_strides()
    wanted = View(x.shape, x.dtype, None, tuple(given)).expand(x.shape)
    laid_out = call.graph.copy(x, wanted.order())
    if laid_out.strides != wanted.strides or start != 0:
        raise Unsupported("on a tensor that has gaps")
    return View(call.shape, x.dtype, laid_out.buffer, tuple(strides), offset or 0)


@lowers("repeat")
def repeat(call: Call, x: Array, counts: Sequence[Size]) -> Array:
    x = call.graph.cheap(x).expand((1,) * (len(counts) - x.rank) + x.shape)
    dims = [dim for own in range(x.rank) for dim in (None, own)]
    shape = tuple(size for pair in zip(counts, x.shape, strict=True) for size in pair)
    return call.graph.reshape(x.pick(dims, shape), call.shape)


@lowers("cat")
def concatenate(call: Call, arrays: Sequence[Array], dim: int = 0) -> Array:
    pieces = [call.graph.cast(x, call.dtype) for x in arrays if 0 not in x.shape]
    if len(pieces) < 2:
        return pieces[0] if pieces else full(call.shape, 0, call.dtype)
    largest = max(pieces, key=lambda x: hint(x.shape[dim]))
    order = largest.natural_order() if largest.shape[dim] != 1 else None
    joined, start = call.graph.allocate(call.shape, call.dtype, order), 0
    for piece in pieces:
        part = joined.narrow(dim, start, piece.shape[dim])
        call.graph.store(part, piece.expand(part.shape))
        start += piece.shape[dim]
    return joined


@lowers("constant_pad_nd")
def pad(call: Call, x: Array, amounts: Sequence[Size], value: Any = 0) -> Array:
    margins = {}
    for back, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        cut = [-amount if hint(amount) < 0 else 0 for amount in pair]
        x = x.narrow(-back, cut[0], x.shape[-back] - sum(cut))
        margins[x.rank - back] = before, after = pair[0] + cut[0], pair[1] + cut[1]
        call.graph.require(before >= 0)
        call.graph.require(after >= 0)
    return call.graph.pad(x, margins, value)


@lowers("slice_scatter")
def overwrite_slice(
    call: Call,
    x: Array,
    new: Array,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Array:
    result = writable_copy(call, x)
    part = result.narrow(dim, _first_index(start, x.shape[dim]), new.shape[dim], step)
    call.graph.store(part, call.graph.cast(new, x.dtype).expand(part.shape))
    return result


@lowers("select_scatter")
def overwrite_index(call: Call, x: Array, new: Array, dim: int, index: Size) -> Array:
    result = writable_copy(call, x)
    part: Any = select(call, result, dim, index)
    call.graph.store(part, call.graph.cast(new, x.dtype).expand(part.shape))
    return result


def writable_copy(call: Call, x: Array) -> View:
    result = call.graph.allocate(x.shape, x.dtype, x.natural_order())
    call.graph.store(result, x)
    return result


def fixed(*sizes: Size) -> None:
    """Refuse an operation unless these sizes are known now."""
    if not all(map(is_fixed, sizes)):
        raise Unsupported("with a size that is free")
