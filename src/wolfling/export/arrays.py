"""The values of a model, as formulas over strided views of memory.

An `Array` computes nothing until a step stores it. Permuting, slicing or broadcasting one only
changes the strides of the views that it reads, so a chain of such operations costs one loop.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from wolfling.export.sizes import (
    Shape,
    Size,
    dense_strides,
    hint,
    is_fixed,
    merged,
    product,
    same,
    simplified,
)


class Role(Enum):
    """Where a buffer lies."""

    INPUT = "the caller's input"
    OUTPUT = "the caller's output"
    CONSTANT = "the file of weights"
    TEMPORARY = "the workspace"
    SCRATCH = "each thread's own part of the workspace, which so stays in that thread's cache"


@dataclass(eq=False)
class Buffer:
    """A stretch of memory. `data` is a constant's entries, in their order there."""

    role: Role
    dtype: torch.dtype
    count: Size
    data: Tensor | None = None

    @property
    def bytes(self) -> Size:
        return simplified(self.count * self.dtype.itemsize)


@dataclass(frozen=True, eq=False)
class Array:
    shape: Shape
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def depth(self) -> int:
        """How deeply its formula nests."""
        return 0

    def sources(self) -> Sequence["Array"]:
        """Return the arrays that it is computed from."""
        return ()

    def parts(self) -> Iterator["Array"]:
        """Yield itself and all that it is computed from, each once."""
        seen: set[int] = set()
        pending = [self]
        while pending:
            if id(array := pending.pop()) not in seen:
                seen.add(id(array))
                pending += reversed(array.sources())
                yield array

    def views(self) -> list["View"]:
        return [part for part in self.parts() if isinstance(part, View)]

    def rewritten(self, change: Callable[["View"], "Array"], shape: Shape) -> "Array":
        """Return the same elementwise formula, of another shape, over changed views."""
        done: dict[int, Array] = {}

        def visit(array: Array) -> Array:
            if id(array) not in done:
                if isinstance(array, View):
                    done[id(array)] = change(array)
                else:
                    assert isinstance(array, Elementwise), f"failed to rewrite a {type(array)}"
                    operands = tuple(map(visit, array.operands))
                    done[id(array)] = dataclasses.replace(array, shape=shape, operands=operands)
            return done[id(array)]

        return visit(self)

    def _restrided(self, shape: Shape, change: Callable[["View"], tuple[Shape, Size]]) -> Any:
        """Give each view the strides that `change` returns, and move it by the distance."""
        shape = tuple(map(simplified, shape))

        def moved(view: View) -> View:
            strides, distance = change(view)
            pairs = zip(shape, strides, strict=True)
            strides = tuple(0 if size == 1 else simplified(stride) for size, stride in pairs)
            return View(shape, view.dtype, view.buffer, strides, simplified(view.offset + distance))

        return self.rewritten(moved, shape)

    def pick(self, dims: Sequence[int | None], shape: Shape | None = None) -> Any:
        """Permute the dimensions. None adds one, along which the array repeats.

        A dimension that is left out is read at 0. One of size 1 repeats to fit `shape`.
        """
        if shape is None:
            shape = tuple(1 if dim is None else self.shape[dim] for dim in dims)
        return self._restrided(
            shape, lambda view: (tuple(0 if d is None else view.strides[d] for d in dims), 0)
        )

    def expand(self, shape: Shape) -> Any:
        return self.pick([*[None] * (len(shape) - self.rank), *range(self.rank)], shape)

    def move(self, source: int, destination: int) -> Any:
        dims = list(range(self.rank))
        dims.insert(destination % self.rank, dims.pop(source))
        return self.pick(dims)

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> Any:
        shape = _replaced(self.shape, dim, length)
        return self._restrided(
            shape,
            lambda v: (_replaced(v.strides, dim, v.strides[dim] * step), v.strides[dim] * start),
        )

    def select(self, dim: int, index: Size) -> Any:
        others = [other for other in range(self.rank) if other != dim % self.rank]
        return self.narrow(dim, index, 1).pick(others)

    def windows(self, dim: int, count: Size, stride: Size, size: Size, dilation: int = 1) -> Any:
        """Let a dimension count windows, and add a last one that runs through each window."""

        def change(view: View) -> tuple[Shape, Size]:
            step = view.strides[dim]
            return (*_replaced(view.strides, dim, step * stride), step * dilation), 0

        return self._restrided((*_replaced(self.shape, dim, count), size), change)

    def reshaped(self, shape: Shape) -> Any:
        """Return the entries in another shape, or None if no strides describe that."""
        strides = {view.strides: _reshaped_strides(view, shape) for view in self.views()}
        if None in strides.values():
            return None
        return self._restrided(shape, lambda view: (strides[view.strides] or (), 0))

    def natural_order(self) -> list[int]:
        """Order the dimensions, outermost first, as they lie in the largest array that it reads."""
        stored = [view for view in self.views() if view.buffer]
        if not stored:
            return list(range(self.rank))
        return max(stored, key=lambda view: (view.extent, view.constant is None)).order()


@dataclass(frozen=True)
class View(Array):
    """Entries of a buffer. Without one, it is the integers `offset + Σ index·stride` themselves."""

    buffer: Buffer | None
    strides: Shape
    offset: Size = 0

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> "View":
        strides = dense_strides(shape, range(len(shape)) if order is None else order)
        return cls(shape, buffer.dtype, buffer, strides).expand(shape)

    @property
    def is_temporary(self) -> bool:
        return self.buffer is not None and self.buffer.role is Role.TEMPORARY

    @property
    def extent(self) -> int:
        """About how many different entries it reads."""
        pairs = zip(self.shape, self.strides, strict=True)
        return hint(product(size for size, stride in pairs if stride != 0))

    @property
    def constant(self) -> Tensor | None:
        """Its entries, if they are known now."""
        numbers = (*self.shape, *self.strides, self.offset)
        if self.buffer is None or self.buffer.data is None or not all(map(is_fixed, numbers)):
            return None
        if min(self.strides, default=0) < 0:
            return None
        data = self.buffer.data
        return data.as_strided(self.shape, self.strides, data.storage_offset() + self.offset)

    def order(self) -> list[int]:
        """Order the dimensions by falling stride. Those that repeat go just outside the last."""
        steps: list[float] = [abs(hint(stride)) for stride in self.strides]
        for dim, step in enumerate(steps):
            if self.shape[dim] == 1 or (step == 0 and all(x == torch.inf for x in steps[:dim])):
                steps[dim] = torch.inf
            elif step == 0:
                steps[dim] = 1.5
        return sorted(range(self.rank), key=lambda dim: -steps[dim])

    def is_contiguous_along(self, dim: int) -> bool:
        return self.shape[dim] == 1 or self.strides[dim] == 1


@dataclass(frozen=True, eq=False)
class Elementwise(Array):
    """Each entry depends on the same entry of its operands, which all have its shape."""

    operands: tuple[Array, ...]

    def sources(self) -> Sequence[Array]:
        return self.operands

    @cached_property
    def depth(self) -> int:
        return 1 + max((operand.depth for operand in self.operands), default=0)


@dataclass(frozen=True, eq=False)
class Apply(Elementwise):
    """`function(site, *values)` writes the code of an entry, given a `code.site.Site`."""

    function: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Lookup(Elementwise):
    """The entries of a view, each read further on by a distance. Those are its two operands."""


def full(shape: Shape, number: Any, dtype: torch.dtype) -> Array:
    """Return an array that holds one number, or one size, everywhere."""
    return Apply(shape, dtype, (), lambda site: site.number(number, dtype))


def positions(shape: Shape, dim: int) -> View:
    """Return each entry's index along a dimension."""
    strides = _replaced((0,) * len(shape), dim, 1)
    return View(shape, torch.int64, None, strides).expand(shape)


def _replaced(shape: Shape, dim: int, size: Size) -> Shape:
    sizes = list(shape)
    sizes[dim] = size
    return tuple(sizes)


def _reshaped_strides(view: View, shape: Shape) -> Shape | None:
    """Cut each run of the view into some of the new dimensions, from the innermost outwards."""
    strides, dim = [0] * len(shape), len(shape)
    for length, stride in reversed(merged(view.shape, view.strides)):
        covered: Size = 1
        while not same(covered, length):
            if (dim := dim - 1) < 0:
                return None
            strides[dim], covered = stride * covered, covered * shape[dim]
    return tuple(strides)
