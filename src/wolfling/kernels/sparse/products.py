"""The arithmetic on one cell of the matrix: its products, and the gradient of its values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from wolfling.jit.function import Function, Variable
from wolfling.jit.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Operand,
    Value,
    fma,
    minimum,
    vector,
)
from wolfling.kernels.sparse.job import OFFSET_UNIT, QUAD
from wolfling.kernels.sparse.packing import interleave
from wolfling.kernels.sparse.schedule import BUNDLE, BUNDLE_WORDS, LOOKAHEAD


@dataclass
class Bundle:
    """One bundle of a `Schedule`, as a kernel reads it. Its *members* are numbered from 0 to 3.

    Attributes:
        slot: Its first slot. Each step has one for each member.
    """

    f: Function
    record: Value
    all_offsets: Value
    slot: Value
    length: Value

    def row(self, member: int) -> Value:
        return self.f.get(self.record, I32, member).unsigned()

    def values(self, values: Value, member: int, ahead: int = 0) -> Value:
        """Point to a member's first value, in this bundle or in one that is `ahead` of it."""
        index = self.f.get(self.record, I32, ahead * BUNDLE_WORDS + BUNDLE + member)
        return self.f.at(values, F32, index.unsigned())

    def offsets(self, step: Operand, members: range) -> list[Value]:
        """Load some members' 16-bit offsets as one word. Every target is little-endian."""
        first = self.f.at(self.all_offsets, I16, self.slot + members[0])
        word = self.f.get(self.f.at(first, I16, step * BUNDLE), ir.IntType(16 * len(members)))
        return [(word.unsigned() >> 16 * i) & 0xFFFF for i in range(len(members))]


@contextmanager
def each_bundle(f: Function, cell: Value, bundles: Value, offsets: Value) -> Iterator[Bundle]:
    """Loop over a cell's bundles, given pointers to its entry and to a schedule's other arrays."""
    first, first_slot, end = (f.get(cell, I64, i) for i in range(3))
    next_slot = f.variable(first_slot)
    with f.loop(first * BUNDLE_WORDS, end * BUNDLE_WORDS, BUNDLE_WORDS) as index:
        record, slot = f.at(bundles, I32, index), next_slot.value
        length = f.get(record, I32, 2 * BUNDLE).unsigned()
        next_slot.value = slot + BUNDLE * length
        yield Bundle(f, record, offsets, slot, length)


def accumulate(
    f: Function,
    totals: Sequence[Sequence[Variable]],
    steps: Operand,
    operands: Callable[[Value], Iterable[tuple[Value, Iterable[Value]]]],
    multiply_add: Callable[[Value, Value, Value], Value] = fma,
) -> None:
    """Write the inner loop of a matrix product, whose sums stay in registers.

    Several rows run side by side, so that enough independent sums hide the latency of each.

    Args:
        totals: For each row, its vectors of sums.
        operands: For a step, gives each row's weight and the input for each of its sums.
    """
    with f.loop(0, steps) as step:
        for row, (weight, inputs) in zip(totals, operands(step), strict=True):
            for total, x in zip(row, inputs, strict=True):
                total.value = multiply_add(weight, x, total.value)


def write_multiply(module: ir.Module, lanes: int, registers: int, depth: int) -> Function:
    """`multiply(cell, bundles, offsets, inputs, sums, values, bias, rows)` adds to a tile's sums.

    Each nonzero is one broadcast and `depth` multiply-adds from aligned memory. In a chunk's first
    cell, `rows` is how many biases there are, and the sums start at those. Later it is 0.
    """
    f = Function(module, f"multiply_{depth}", *[POINTER] * 7, I64)
    cell, bundles, offsets, inputs, sums, values, bias, rows = f.args
    floats = vector(F32, lanes)

    def multiply(bundle: Bundle, members: range) -> None:
        homes = [f.at(sums, F32, bundle.row(member) * depth * lanes) for member in members]
        totals = [[Variable(f, floats) for _ in range(depth)] for _ in members]
        with f.if_else(rows > 0) as (fresh, begun):
            with fresh:
                for member, row in zip(members, totals, strict=True):
                    start = f.get(bias, F32, minimum(bundle.row(member), rows - 1))
                    for total in row:
                        total.value = start
            with begun:
                for home, row in zip(homes, totals, strict=True):
                    for j, total in enumerate(row):
                        total.value = f.get(home, floats, j * lanes)
        weights = [bundle.values(values, member) for member in members]

        def operands(step: Value) -> Iterator[tuple[Value, Iterator[Value]]]:
            for own, offset in zip(weights, bundle.offsets(step, members), strict=True):
                yield f.get(own, F32, step).to(floats), _tile_at(f, inputs, offset, depth, lanes)

        accumulate(f, totals, bundle.length, operands)
        for home, row in zip(homes, totals, strict=True):
            for j, total in enumerate(row):
                f.put(total.value, home, j * lanes)

    with each_bundle(f, cell, bundles, offsets) as bundle:
        for member in range(BUNDLE):  # The processor cannot guess where sorted rows lie.
            upcoming = bundle.values(values, member, ahead=LOOKAHEAD)
            f.prefetch(f.at(upcoming, F32, bundle.length))
        for members in _side_by_side(registers - 2, depth):
            multiply(bundle, members)
    return f.finish(internal=True)


def write_correlate(module: ir.Module, lanes: int, registers: int, depth: int) -> Function:
    """`correlate(cell, bundles, offsets, inputs, totals, gradients, spacing)` adds to `totals`.

    Each slot gets a dot product, of its input and its row of the output's `gradients`, whose rows
    are `spacing` floats apart. They stay in registers, and those that run side by side share the
    sums across the lanes.
    """
    f = Function(module, f"correlate_{depth}", *[POINTER] * 6, I64)
    cell, bundles, offsets, inputs, totals, gradients, spacing = f.args
    floats = vector(F32, lanes)

    with each_bundle(f, cell, bundles, offsets) as bundle:
        for members in _side_by_side(registers, depth + 1):
            homes = [f.at(gradients, F32, bundle.row(member) * spacing) for member in members]
            rows = [[f.get(home, floats, j * lanes) for j in range(depth)] for home in homes]
            with f.loop(0, bundle.length) as step:
                products = [
                    _dot(row, list(_tile_at(f, inputs, offset, depth, lanes)))
                    for row, offset in zip(rows, bundle.offsets(step, members), strict=True)
                ]
                total = f.at(totals, F32, bundle.slot + members[0] + BUNDLE * step)
                sums = sum_lanes(products)
                f.put(f.get(total, sums.type) + sums, total)
    return f.finish(internal=True)


def multiply_row(f: Function, bundle: Bundle, x: Value, values: Value) -> Value:
    """Return a bundle's products with one row of input. Its length is a multiple of `QUAD`."""
    members, quad = range(BUNDLE), vector(F32, QUAD)
    weights = [bundle.values(values, member) for member in members]
    totals = [[f.variable(0, quad)] for _ in members]

    def operands(step: Value) -> Iterator[tuple[Value, list[Value]]]:
        for pair in (members[:2], members[2:]):
            offsets = [bundle.offsets(QUAD * step + i, pair) for i in range(QUAD)]
            for member, columns in zip(pair, zip(*offsets, strict=True), strict=True):
                yield f.get(weights[member], quad, QUAD * step), [f.gather(x, columns)]

    accumulate(f, totals, bundle.length // QUAD, operands)
    return sum_lanes([total.value for (total,) in totals])


def sum_lanes(vectors: list[Value]) -> Value:
    """Return a vector with the sum of each of one, two or four vectors."""
    count = len(vectors)
    while half := len(vectors) // 2:
        pairs = (interleave(vectors[i], vectors[i + half]) for i in range(half))
        vectors = [low + high for low, high in pairs]
    (total,) = vectors
    while (half := total.lanes // 2) >= count:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return total


def _dot(first: list[Value], second: list[Value]) -> Value:
    total = first[0] * second[0]
    for x, y in zip(first[1:], second[1:], strict=True):
        total = fma(x, y, total)
    return total


def _tile_at(f: Function, inputs: Value, offset: Value, depth: int, lanes: int) -> Iterator[Value]:
    start = f.at(inputs, I8, offset * OFFSET_UNIT)
    return (f.get(start, vector(F32, lanes), j * lanes) for j in range(depth))


def _side_by_side(registers: int, per_row: int) -> list[range]:
    """Divide a bundle's members into the largest groups that fit the registers."""
    size = max(rows for rows in (1, 2, BUNDLE) if rows * per_row <= registers)
    return [range(first, first + size) for first in range(0, BUNDLE, size)]
