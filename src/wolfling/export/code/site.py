"""The function of one step, and the value of a formula at one position in it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from llvmlite import ir

from wolfling.export import sizes
from wolfling.export.arrays import Apply, Array, Buffer, Lookup, Role, View
from wolfling.export.code.memory import Memory
from wolfling.export.sizes import THREADS, Free, Size
from wolfling.jit.function import Function
from wolfling.jit.target import Target
from wolfling.jit.values import (
    F32,
    I1,
    I8,
    I64,
    POINTER,
    Operand,
    Value,
    alike,
    intrinsic,
    shaped_like,
    vector,
)
from wolfling.ops.rendering import render

Dims = tuple[int, ...]

_LEAST_POSITIONS = 256


def element_in_memory(dtype: torch.dtype) -> ir.Type:
    return F32 if dtype.is_floating_point else ir.IntType(8 * dtype.itemsize)


def element_in_registers(dtype: torch.dtype) -> ir.Type:
    return F32 if dtype.is_floating_point else I1 if dtype == torch.bool else I64


def _as_dtype(value: Value, dtype: torch.dtype) -> Value:
    """Convert as torch does. A narrow integer wraps around, and is then held in 64 bits."""
    if element_in_registers(dtype) != I64:
        return value.to(element_in_registers(dtype))
    if not value.is_integer:  # The plain conversion of a NaN could slip through a later check.
        wide = shaped_like(value.type, I64)
        value = intrinsic("fptosi.sat", wide, value, over=[wide, value.type])
    value = value.to(element_in_memory(dtype))
    return value.unsigned() if dtype == torch.uint8 else value.to(I64)


class StepFunction(Function):
    """`step(context, places, time, part)` does one of as many parts as there are threads.

    `places` says where its buffers lie, so layers of the same shape can share one function.

    Attributes:
        buffers: Those that it uses, in the order of their places.
    """

    def __init__(
        self, module: ir.Module, target: Target, memory: Memory, time: Free | None
    ) -> None:
        super().__init__(module, module.get_unique_name("step"), POINTER, POINTER, I64, I64)
        self.target, self.lanes, self.memory = target, target.lanes, memory
        self.context, self._places, turn, self.part = self.args
        self.buffers: dict[Buffer, Value] = {}
        self._sizes = {
            size: self.get(self.context, I64, w) for size, w in memory.size_words.items()
        }
        self._sizes |= {time: turn} if time else {}
        self.parts = self._sizes[THREADS]

    def size(self, size: Size) -> Operand:
        if not sizes.is_fixed(size := sizes.simplified(size)) and size not in self._sizes:
            with self.at_entry():
                self._sizes[size] = sizes.evaluate(size, self._sizes)
        return size if sizes.is_fixed(size) else self._sizes[size]

    def count(self, array: Array, dims: Sequence[int]) -> Operand:
        return self.size(sizes.product(array.shape[dim] for dim in dims))

    def start_of(self, view: View) -> Value:
        """Return the address of a view's first entry."""
        assert view.buffer
        if view.buffer not in self.buffers:
            with self.at_entry():
                word, skip = (
                    self.get(self._places, I64, 2 * len(self.buffers) + i) for i in (0, 1)
                )
                if view.buffer.role is Role.SCRATCH:
                    skip = self.part * self.get(self.context, I64, Memory.SCRATCH_BYTES)
                self.buffers[view.buffer] = self.at(self.get(self.context, POINTER, word), I8, skip)
        element = element_in_memory(view.dtype)
        return self.at(self.buffers[view.buffer], element, self.size(view.offset))

    def distance(self, view: View, dims: Sequence[int], index: Operand) -> Operand:
        """Return how far a view moves when some dimensions, counted as one, reach an index."""
        runs = sizes.merged(*(tuple(x[dim] for dim in dims) for x in (view.shape, view.strides)))
        total: Operand = 0
        while any(stride != 0 for _, stride in runs):
            size, stride = runs.pop()
            index, own = divmod(index, self.size(size)) if runs else (0, index)
            if stride != 0:
                total = own * self.size(stride) + total
        return total

    def address(self, view: View, *indices: tuple[Sequence[int], Operand]) -> Value:
        """Return the address of a view's entry, given groups of dimensions and an index in each."""
        address = self.start_of(view)
        for dims, index in indices:
            address = self.at(
                address, element_in_memory(view.dtype), self.distance(view, dims, index)
            )
        return address

    def shares_positions(self, positions: Operand) -> Value:
        """Whether threads divide an array that has its channels outermost by its positions.

        Each then reads what it wrote itself. But with few, they would prefetch each other's lines.
        """
        return positions >= _LEAST_POSITIONS * self.parts

    def share(self, count: Operand) -> tuple[Value, Value]:
        """Return this part's range of some items."""
        return self.part * count // self.parts, (self.part + 1) * count // self.parts


@dataclass(frozen=True)
class Site:
    """A position in an array: one entry, or a vector of neighbours.

    Attributes:
        indices: Groups of dimensions, and the index in each.
        along: The group that the lanes run along. Every view must step through it evenly.
        mask: The lanes that exist, if some do not.
        known: Values that have been written, by the identity of their arrays.
    """

    f: StepFunction
    indices: tuple[tuple[Dims, Operand], ...] = ()
    along: Dims = ()
    mask: Value | None = None
    known: dict[int, Value] = field(default_factory=dict)

    def at(self, dims: Sequence[int], index: Operand) -> "Site":
        return replace(self, indices=(*self.indices, (tuple(dims), index)), known={})

    def vector_at(self, dims: Sequence[int], index: Operand, mask: Value | None) -> "Site":
        return replace(self.at(dims, index), along=tuple(dims), mask=mask)

    @contextmanager
    def each(self, array: Array, groups: Sequence[Dims]) -> Iterator["Site"]:
        """Loop over some groups of an array's dimensions."""
        with ExitStack() as loops:
            site = self
            for dims in groups:
                site = site.at(dims, loops.enter_context(self.f.loop(0, self.f.count(array, dims))))
            yield site

    def type_of(self, element: ir.Type) -> ir.Type:
        return vector(element, self.f.lanes) if self.along else element

    def lane_stride(self, view: View) -> Operand:
        strides = [view.strides[dim] for dim in self.along if view.shape[dim] != 1]
        return self.f.size(strides[-1]) if strides else 0

    # Reading and writing

    def value(self, array: Array) -> Value:
        """Write the code of an entry. It is a scalar if it is the same in every lane."""
        if id(array) not in self.known:
            if isinstance(array, View):
                value = self._read(array)
            elif isinstance(array, Lookup):
                table, shift = array.operands
                assert isinstance(table, View)
                value = self._read(table, self.value(shift))
            else:
                assert isinstance(array, Apply), f"failed to write a {type(array)}"
                value = array.function(self, *map(self.value, array.operands))
            self.known[id(array)] = _as_dtype(value, array.dtype)
        return self.known[id(array)]

    def _read(self, view: View, shift: Operand = 0) -> Value:
        f, stride, element = self.f, self.lane_stride(view), element_in_memory(view.dtype)
        is_uniform = isinstance(stride, int) and stride == 0
        if view.buffer is None:
            distances = (f.distance(view, dims, index) for dims, index in self.indices)
            first = f.convert(sum(distances, f.size(view.offset)), I64)
            return first if is_uniform else first + f.lane_numbers(f.lanes, I64) * stride
        address = f.address(view, *self.indices)
        if isinstance(shift, Value) and shift.is_vector:
            addresses = f.at(address, element, shift + f.lane_numbers(f.lanes, I64) * stride)
            mask = f.convert(True, self.type_of(I1)) if self.mask is None else self.mask
            return f.get_each(addresses, self.type_of(element), mask)
        address = f.at(address, element, shift)
        if is_uniform:
            return f.get(address, element)
        return f.get_strided(address, self.type_of(element), stride, self.mask)

    def store(self, target: View, value: Value, shift: Operand = 0) -> None:
        """Store an entry. The lanes of a vector must be neighbours in the target."""
        kind = self.type_of(element_in_memory(target.dtype))
        self.f.put(value.to(kind), self.f.address(target, *self.indices), shift, self.mask)

    def finish(self, step: Any, aggregate: Value | None = None) -> None:
        """Store a `Store`'s entry, given that of its aggregate."""
        if aggregate is not None:
            self.known[id(step.aggregate)] = aggregate
        self.store(step.target, self.value(step.value), self.value(step.shift) if step.shift else 0)

    # What the function of an `Apply` may ask for

    def number(self, number: Any, dtype: torch.dtype) -> Value:
        if not sizes.is_fixed(number):
            number = self.f.size(number)
        if isinstance(number, Value):
            return number
        if isinstance(number, float) and not (dtype.is_floating_point or math.isfinite(number)):
            return self.f.convert(number, F32)
        number = bool(number) if dtype == torch.bool else number
        return self.f.convert(number, element_in_registers(dtype))

    def render(self, formula: Callable[..., Any], *values: Value) -> Value:
        return render(self.f, formula, *alike(*values))

    def each_lane(self, function: Callable[..., Value], *values: Value) -> Value:
        """Apply a function that only takes scalars."""
        first, *others = alike(*values)
        if not first.is_vector:
            return function(first, *others)
        result = self.f.variable(first)
        with self.f.loop(0, first.lanes) as lane:
            scalar = function(*(value.lane(lane) for value in (first, *others)))
            result.value = result.value.with_lane(lane, scalar)
        return result.value

    def call_c(self, name: str, *values: Value) -> Value:
        return self.each_lane(lambda *scalars: self.f.external(name, F32, *scalars), *values)

    def require(self, condition: Value, message: str) -> None:
        """Make the run end with an error unless a condition holds. Until then it goes on."""
        fails = ~condition
        if fails.is_vector:
            fails = (fails if self.mask is None else fails & self.mask).any()
        with self.f.if_then(fails, likely=False):
            status = self.f.convert(self.f.memory.status(message), I64)
            self.f.put(status, self.f.context, Memory.STATUS)


def even_groups(dims: Sequence[int], views: Sequence[View]) -> list[Dims]:
    """Join neighbours among some dimensions where every view steps through them as one."""
    groups: list[Dims] = []
    for dim in dims:
        if views[0].shape[dim] == 1:
            continue
        if groups and all(
            sizes.same(view.strides[groups[-1][-1]], view.strides[dim] * views[0].shape[dim])
            for view in views
        ):
            groups[-1] += (dim,)
        else:
            groups.append((dim,))
    return groups


def is_ragged(count: Operand, lanes: int) -> bool:
    """Whether a count may leave the last vector incomplete."""
    return not isinstance(count, int) or count % lanes > 0
