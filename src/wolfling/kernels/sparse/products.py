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
from wolfling.kernels.sparse.schedule import BUNDLE, BUNDLE_WORDS
from wolfling.kernels.sparse.shuffles import sum_lanes

_PAIR_REGISTERS = BUNDLE  # What the pairs of weights take beside the sums.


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

    def values(self, values: Value, member: int) -> Value:
        """Point to a member's first value."""
        return self.f.at(values, F32, self.f.get(self.record, I32, BUNDLE + member).unsigned())

    def offsets(self, step: Operand, members: range) -> list[Value]:
        return self.offsets_at(step * BUNDLE + members[0], len(members))

    def offsets_at(self, slot: Operand, count: int) -> list[Value]:
        """Load up to four 16-bit offsets as one word. Every target is little-endian."""
        first = self.f.at(self.f.at(self.all_offsets, I16, self.slot), I16, slot)
        word = self.f.get(first, ir.IntType(16 * count)).unsigned()
        return [(word >> 16 * i) & 0xFFFF for i in range(count)]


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
    cell, `rows` is how many biases there are, and the sums start from those. Later it is 0.
    """
    f = Function(module, f"multiply_{depth}", *[POINTER] * 7, I64)
    cell, bundles, offsets, inputs, sums, values, bias, rows = f.args
    floats = vector(F32, lanes)

    def multiply(bundle: Bundle, members: range) -> None:
        totals = [[f.variable(0, floats) for _ in range(depth)] for _ in members]
        weights = [bundle.values(values, member) for member in members]

        def take_steps(first: Operand, count: Value, stride: int) -> None:
            def operands(i: Value) -> Iterator[tuple[Value, Iterator[Value]]]:
                step = first + i * stride
                steps = [bundle.offsets(step + k, members) for k in range(stride)]
                for own, own_offsets in zip(weights, zip(*steps, strict=True), strict=True):
                    loaded = f.get(own, vector(F32, stride), step)
                    for k, offset in enumerate(own_offsets):
                        yield loaded.shuffle([k] * lanes), _tile_at(f, inputs, offset, depth, lanes)

            accumulate(f, [row for row in totals for _ in range(stride)], count, operands)

        if registers - len(members) * depth > _PAIR_REGISTERS:
            # Loads are the limit, so a row fetches two weights with one.
            take_steps(0, bundle.length // 2, stride=2)
            take_steps(bundle.length & -2, bundle.length & 1, stride=1)
        else:
            take_steps(0, bundle.length, stride=1)

        # What the sums start from is added last, so that the loop need not wait for it.
        homes = [f.at(sums, F32, bundle.row(member) * depth * lanes) for member in members]
        with f.if_else(rows > 0) as (fresh, begun):
            with fresh:
                for member, home, row in zip(members, homes, totals, strict=True):
                    start = f.get(bias, F32, minimum(bundle.row(member), rows - 1))
                    for j, total in enumerate(row):
                        f.put(total.value + start, home, j * lanes)
            with begun:
                for home, row in zip(homes, totals, strict=True):
                    for j, total in enumerate(row):
                        f.put(total.value + f.get(home, floats, j * lanes), home, j * lanes)

    with each_bundle(f, cell, bundles, offsets) as bundle:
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
    """Return a bundle's products with one row of input. Its schedule has runs of `QUAD` slots."""
    members = range(BUNDLE)
    weights = [bundle.values(values, member) for member in members]

    def take_steps(first: Operand, count: Value, stride: int) -> Value:
        totals = [[f.variable(0, vector(F32, stride))] for _ in members]

        def operands(i: Value) -> Iterator[tuple[Value, list[Value]]]:
            step = first + i * stride
            for member, own in enumerate(weights):
                runs = ((step + k) * BUNDLE + member * QUAD for k in range(0, stride, QUAD))
                columns = [column for run in runs for column in bundle.offsets_at(run, QUAD)]
                yield f.get(own, vector(F32, stride), step), [f.gather(x, columns)]

        accumulate(f, totals, count, operands)
        return sum_lanes([total.value for (total,) in totals])

    pairs, odd = divmod(bundle.length // QUAD, 2)
    return take_steps(0, pairs, 2 * QUAD) + take_steps(pairs * 2 * QUAD, odd, QUAD)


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
