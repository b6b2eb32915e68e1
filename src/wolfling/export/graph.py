"""Collects a model's steps. It decides which arrays are stored, and in what layout."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from wolfling.export.arrays import Apply, Array, Buffer, Role, View, full
from wolfling.export.errors import Unsupported
from wolfling.export.sizes import Free, Shape, Size, hint, is_fixed, product, simplified
from wolfling.export.steps import Reduction, Repeat, Step, Store
from wolfling.jit.target import Target

DTYPES = (torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
"""What memory may hold. The C interface numbers them in this order, from 1."""

MAX_DEPTH = 40
"""A formula that nests more deeply is stored."""


class Requirement(NamedTuple):
    """A condition on the sizes, which is checked before each run.

    Attributes:
        spares_ones: It is checked with 2 for each size of 1, as torch assumed that when tracing.
    """

    condition: Any
    message: str
    spares_ones: bool = False


def dtype_for(dtype: torch.dtype) -> torch.dtype:
    """Return the type that stands for one of torch's. Every float is computed as a float32."""
    if dtype.is_floating_point:
        return torch.float32
    if dtype not in DTYPES:
        raise Unsupported(f"on {dtype}")
    return dtype


class Graph:
    """A model that is being compiled for a target.

    Attributes:
        origin: The layer and line of the model that are being compiled, for messages.
        state: The first values of the last inputs, whose next values are the last outputs.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.inputs: list[View] = []
        self.outputs: list[View] = []
        self.state: list[View] = []
        self.steps: list[Step] = []
        self.requirements: dict[Any, Requirement] = {}
        self.origin = ""
        self._remembered: dict[Any, Any] = {}

    def require(self, condition: Any, message: str = "", spares_ones: bool = False) -> None:
        if condition not in (True, sympy.true):
            message = message or f"The inputs' sizes do not suit {self.origin}: {condition} fails."
            key = condition, spares_ones
            self.requirements.setdefault(key, Requirement(condition, message, spares_ones))

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Return what `make` gave the first time for this key, such as a weight's packed form."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    # Memory

    def constant(self, tensor: Tensor) -> View:
        """Return a view of a tensor that goes in the file of weights, if any step reads it."""
        tensor = tensor.detach()
        distinct = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
        data = distinct.to(dtype_for(tensor.dtype)).contiguous().flatten()
        buffer = Buffer(Role.CONSTANT, data.dtype, len(data), data)
        return View.of(buffer, tuple(distinct.shape)).expand(tuple(tensor.shape))

    def allocate(
        self,
        shape: Shape,
        dtype: torch.dtype = torch.float32,
        order: Sequence[int] | None = None,
        role: Role = Role.TEMPORARY,
    ) -> View:
        shape = tuple(map(simplified, shape))
        return View.of(Buffer(role, dtype, product(shape)), shape, order)

    def store(self, target: View, value: Array, shift: Array | None = None) -> None:
        if 0 not in target.shape:
            self.add(Store(target, value, shift))

    def add(self, step: Any) -> None:
        """Append a step, and require that it stays inside its buffers at any size."""
        for view in (step.target, *step.reads()):
            self.require_inside(view)
        self.steps.append(step)

    def require_inside(self, view: View) -> None:
        if view.buffer is None or 0 in view.shape:
            return
        first = last = view.offset
        for size, stride in zip(view.shape, view.strides, strict=True):
            if hint(stride) < 0:
                first += (size - 1) * stride
            else:
                last += (size - 1) * stride
        for margin in map(simplified, (first, view.buffer.count - 1 - last)):
            for extreme in self._at_first_and_last_time(margin):
                assert hint(extreme) >= 0, f"{self.origin} reads outside its memory"
                self.require(extreme >= 0)

    def _at_first_and_last_time(self, size: Size) -> list[Size]:
        if is_fixed(size) or (loop := self._remembered.get(Repeat)) is None:
            return [size]
        return [simplified(size.subs(loop.time, time)) for time in (0, loop.count - 1)]

    @contextmanager
    def repeat(self, count: Size) -> Iterator[Free]:
        """Let the steps that are added in the block run `count` times. Yield the turn."""
        loop = self._remembered[Repeat] = Repeat(Free.named("time", 0), count, [])
        outer, self.steps = self.steps, loop.steps
        yield loop.time
        self.steps = [*outer, loop]
        del self._remembered[Repeat]

    def copy(self, array: Array, order: Sequence[int] | None = None) -> View:
        """Store an array without gaps, in an order of its dimensions or else the natural one."""
        order = array.natural_order() if order is None else order
        if isinstance(array, View) and (known := array.constant) is not None:
            laid_out = self.constant(known.permute(list(order)).contiguous())
            return laid_out.pick([list(order).index(dim) for dim in range(array.rank)])
        target = self.allocate(array.shape, array.dtype, order)
        self.store(target, array)
        return target

    def compact(self, array: Array, order: Sequence[int] | None = None) -> View:
        """Like `copy`, but a dimension along which the array repeats takes no memory."""
        views = array.views()
        varies = [any(view.strides[dim] != 0 for view in views) for dim in range(array.rank)]
        distinct = array.pick([dim if flag else None for dim, flag in enumerate(varies)])
        return self.copy(distinct, order).expand(array.shape)

    def stored(self, array: Array) -> View:
        """Return an array as a view of memory, storing it if it is a formula."""
        return array if isinstance(array, View) and array.buffer else self.compact(array)

    def cheap(self, array: Array) -> Array:
        """Return an array in a form that costs nothing to read many times."""
        return array if isinstance(array, View) or not array.sources() else self.compact(array)

    def along(self, array: Array, dim: int, *, overread: bool = False) -> View:
        """Return an array in memory, with neighbouring entries along one dimension.

        Args:
            overread: A kernel will read up to two vectors past either end, which only the
                workspace allows.
        """
        is_stored = isinstance(array, View) and (array.is_temporary if overread else array.buffer)
        if isinstance(array, View) and is_stored and array.is_contiguous_along(dim):
            return array
        order = [other for other in array.natural_order() if other != dim % array.rank]
        order.append(dim % array.rank)
        if not overread:
            return self.copy(array, order)
        self.store(target := self.allocate(array.shape, array.dtype, order), array)
        return target

    # Operations

    def expand(self, array: Array, shape: Shape) -> Array:
        pairs = zip(reversed(shape), (*reversed(array.shape), *[1] * len(shape)), strict=False)
        repeats = any(new != 1 and old == 1 for new, old in pairs)
        return (self.cheap(array) if repeats else array).expand(shape)

    def reshape(self, array: Array, shape: Shape) -> Array:
        if (reshaped := array.reshaped(shape)) is not None:
            return reshaped
        contiguous = self.copy(array, range(array.rank))
        assert contiguous.buffer
        return View.of(contiguous.buffer, shape)

    def apply(self, function: Callable[..., Any], dtype: torch.dtype, *operands: Array) -> Array:
        """Broadcast some arrays, and apply `function(site, *values)` to each entry."""
        shape = broadcast(*(operand.shape for operand in operands))
        shallow = (self.compact(x) if x.depth > MAX_DEPTH else x for x in operands)
        return Apply(shape, dtype, tuple(self.expand(x, shape) for x in shallow), function)

    def cast(self, value: Any, dtype: torch.dtype) -> Array:
        """Return an array, or a number, as an array of some type."""
        if not isinstance(value, Array):
            return full((), value, dtype)
        return value if value.dtype == dtype else self.apply(lambda site, x: x, dtype, value)

    def compute(self, function: Callable[..., Any], dtype: torch.dtype, *operands: Any) -> Array:
        """Bring arrays and numbers to one type, and apply a function of `jit`'s values."""
        arrays = (self.cast(operand, dtype) for operand in operands)
        return self.apply(lambda site, *values: function(*values), dtype, *arrays)

    def formula(self, formula: Callable[..., Any], *operands: Any) -> Array:
        """Apply a formula in `ops` to arrays and numbers, as floats."""
        arrays = (self.cast(operand, torch.float32) for operand in operands)
        return self.apply(lambda site, *x: site.render(formula, *x), torch.float32, *arrays)

    def reduce(self, kind: str, array: Array, dims: Sequence[int], keep: bool = True) -> View:
        """Store a reduction over some dimensions, which stay with the size 1 if `keep`."""
        order, reduced = array.natural_order(), {dim % max(array.rank, 1) for dim in dims}
        kept = [dim for dim in range(array.rank) if dim not in reduced]
        operand = array.pick([*kept, *(dim for dim in order if dim in reduced)])
        shape = operand.shape[: len(kept)]
        target = self.allocate(shape, array.dtype, [kept.index(d) for d in order if d in kept])
        self.store(target, Reduction(shape, array.dtype, operand, kind))
        dims_after = [kept.index(dim) if dim in kept else None for dim in range(array.rank)]
        return target.pick(dims_after) if keep else target

    def pad(
        self,
        array: Array,
        margins: dict[int, tuple[Size, Size]],
        number: Any = 0,
        order: Sequence[int] | None = None,
    ) -> View:
        """Store an array with a number before and after it, along some dimensions."""
        shape = [size + sum(margins.get(dim, ())) for dim, size in enumerate(array.shape)]
        padded = inside = self.allocate(tuple(shape), array.dtype, order or array.natural_order())
        for dim, (before, after) in margins.items():
            for start, length in ((0, before), (before + array.shape[dim], after)):
                border = inside.narrow(dim, start, length)
                self.store(border, full(border.shape, number, array.dtype))
            inside = inside.narrow(dim, before, array.shape[dim])
        self.store(inside, array)
        return padded


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)
