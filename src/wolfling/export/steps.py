"""What a compiled model does: a list of steps, each of which all threads share.

A `Store` writes an array to memory. Its formula may hold one *aggregate*: a reduction or a matrix
product. The rest of the formula is then the *ending* of that kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from wolfling.export.arrays import Array, View
from wolfling.export.sizes import Free, Size, product
from wolfling.kernels.dense import Tile

PANEL_CHUNKS = 4
"""The chunks of a sparse product's outputs that share one packing of the input."""


@dataclass(frozen=True, eq=False)
class Aggregate(Array):
    """Each entry depends on many entries of its sources."""

    @property
    def cost(self) -> Size:
        """About how many operations each entry takes."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Reduction(Aggregate):
    """The "sum", "prod", "max" or "min" over the dimensions that `operand` has beyond its own."""

    operand: Array
    kind: str

    def sources(self) -> Sequence[Array]:
        return (self.operand,)

    @property
    def cost(self) -> Size:
        return 8 * product(self.operand.shape[self.rank :])


@dataclass(frozen=True, eq=False)
class Product(Aggregate):
    """A matrix product, of the shape `(*batch, *rows, columns)`.

    Attributes:
        left: Its shape is `(*batch, *rows, *depth)`.
    """

    left: View

    @property
    def depth_dims(self) -> range:
        return range(self.rank - 1, self.left.rank)


@dataclass(frozen=True, eq=False)
class DenseProduct(Product):
    """Its columns lie along the lanes. `right` is the first panel: `(*batch, depth, columns)`."""

    right: View
    panel_stride: Size
    tile: Tile

    def sources(self) -> Sequence[Array]:
        return self.left, self.right

    @property
    def cost(self) -> Size:
        return self.right.shape[-2]


@dataclass(frozen=True, eq=False)
class SparseProduct(Product):
    """Its rows lie along the lanes. It has no batch, and its depth is `(channels, *taps)`.

    Attributes:
        schedule: The arrays of a `kernels.sparse.schedule.Schedule`.
        row_schedule: Those for a single row, if there may be just one.
        values: The nonzeros.
        chunk: The outputs in a chunk.
        slab: The channels in a slab.
        pitch: The most vectors of rows in a tile.
        scratch: Each thread's packed slab, its sums, and a single row.
    """

    schedule: tuple[View, ...]
    row_schedule: tuple[View, ...]
    values: View
    chunk: int
    slab: int
    pitch: int
    scratch: View

    def sources(self) -> Sequence[Array]:
        return self.left, self.values, self.scratch, *self.schedule, *self.row_schedule

    @property
    def cost(self) -> Size:
        return 2 * self.values.shape[0] // self.shape[-1]


@dataclass(eq=False)
class Store:
    """Write `value` to `target`.

    Attributes:
        shift: How much further on each entry is written, in a scatter. Those go one at a time.
    """

    target: View
    value: Array
    shift: Array | None = None

    @property
    def aggregate(self) -> Aggregate | None:
        return next((part for part in self.value.parts() if isinstance(part, Aggregate)), None)

    def reads(self) -> list[View]:
        return self.value.views() + (self.shift.views() if self.shift else [])

    @property
    def work(self) -> Size:
        entries, aggregate = product(self.target.shape), self.aggregate
        if isinstance(aggregate, Product):  # Fetching the weights takes as long as some more rows.
            entries += 4 * aggregate.shape[-1]
        return entries * (aggregate.cost + 8 if aggregate else 8)


@dataclass(eq=False)
class Attention:
    """`softmax(scale·query·keyᵀ + mask)·value`, on arrays of `(*batch, positions, features)`.

    Attributes:
        scratch: Each thread's panel of queries, and then their scores.
    """

    target: View
    query: View
    key: View
    value: View
    mask: View | None
    scale: Size
    is_causal: bool
    tile: Tile
    scratch: View

    def reads(self) -> list[View]:
        masks = [self.mask] if self.mask else []
        return [self.query, self.key, self.value, self.scratch, *masks]

    @property
    def work(self) -> Size:
        return 3 * product(self.target.shape) * self.key.shape[-2]


@dataclass(eq=False)
class Repeat:
    """Take some steps for each `time` from 0 to before `count`. They hold no `Repeat`."""

    time: Free
    count: Size
    steps: list["Step"]

    @property
    def work(self) -> Size:
        return self.count * sum(step.work for step in self.steps)


Step: TypeAlias = Store | Attention | Repeat


def each_kernel(steps: Sequence[Step]) -> Iterator[Store | Attention]:
    """Yield the steps, with those of each `Repeat` in its stead."""
    for step in steps:
        yield from each_kernel(step.steps) if isinstance(step, Repeat) else [step]
