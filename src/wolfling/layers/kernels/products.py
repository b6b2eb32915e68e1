"""The arithmetic: a chunk of the matrix times a packed block, or times one row of input."""

from itertools import chain

from llvmlite import ir

from wolfling.jit.builder import F32, I8, I16, I32, I64, POINTER, vector
from wolfling.layers.job import BUNDLE, OFFSET_UNIT, ROW_BUNDLE
from wolfling.layers.kernels.writer import Writer


def write_multiply(module: ir.Module, lanes: int, registers: int, depth: int) -> ir.Function:
    """`multiply(block, chunk, packed, sums)` adds a chunk's products to a tile of `depth` vectors.

    Each nonzero is one broadcast and `depth` multiply-adds from aligned memory. Several rows run
    side by side, so that enough independent sums are in flight to hide the latency of each. Loads
    are the limit, so those rows fetch their weights with one, and their offsets with another.
    """
    b = Writer(module, f"multiply_{depth}", lanes, I64, I64, POINTER, POINTER)
    job, (block, chunk, packed, sums) = b.job, b.arguments
    together = max(rows for rows in (1, 2, BUNDLE) if rows * depth <= registers - 2)
    bundles, offsets, values = map(b.pointer, (job.bundles, job.offsets, job.values))
    bias = b.floats_on(b.pointer(job.bias), chunk * job.chunk)
    first, last, nonzero = b.bundles_of(block * job.chunks + chunk)
    cursor = b.holding(nonzero)

    with b.each(first * (BUNDLE + 1), last * (BUNDLE + 1), BUNDLE + 1) as bundle:
        begin = b.read(cursor, I64)
        end = begin + b.read(bundles, I16, bundle + BUNDLE) * BUNDLE
        b.put(end, cursor)
        for slots in (range(start, start + together) for start in range(0, BUNDLE, together)):
            rows = [b.read(bundles, I16, bundle + slot) for slot in slots]
            homes = [
                [b.floats_on(sums, (row * depth + j) * lanes) for j in range(depth)] for row in rows
            ]
            totals = [[b.variable(b.floats) for _ in range(depth)] for _ in rows]
            pairs = list(zip(chain(*homes), chain(*totals), strict=True))
            with b.if_else(block.equals(0)) as (fresh, begun):
                with fresh:
                    for row, variables in zip(rows, totals, strict=True):
                        for total in variables:
                            b.put(b.convert(b.get(bias, F32, row), b.floats), total)
                with begun:
                    for home, total in pairs:
                        b.put(b.get(home, b.floats), total)
            with b.each(begin, end, BUNDLE) as index:
                weights = b.get(values, vector(F32, together), index + slots[0])
                places = b.read_several(offsets, index + slots[0], together)
                for i, (place, variables) in enumerate(zip(places, totals, strict=True)):
                    inputs = b.at(packed, I8, place * OFFSET_UNIT)
                    weight = b.shuffle(weights, weights, [i] * lanes)
                    for j, total in enumerate(variables):
                        b.fma(weight, b.get(inputs, b.floats, j * lanes), total)
            for home, total in pairs:
                b.put(b.get(total, b.floats), home)
    return b.finish()


def write_row(module: ir.Module, lanes: int) -> ir.Function:
    """`row(worker, x, y, scratch)` multiplies one row of input, with one output in each lane."""
    b = Writer(module, "row", lanes, I64, POINTER, POINTER, POINTER)
    job, (worker, x, y, _) = b.job, b.arguments
    bundles, offsets, values = map(b.pointer, (job.bundles, job.offsets, job.values))
    bias, floats = b.pointer(job.bias), vector(F32, ROW_BUNDLE)

    with b.each(
        job.chunks * worker // job.workers, job.chunks * (worker + 1) // job.workers
    ) as chunk:
        first, last, nonzero = b.bundles_of(chunk)
        cursor = b.holding(nonzero)
        with b.each(first * (ROW_BUNDLE + 1), last * (ROW_BUNDLE + 1), ROW_BUNDLE + 1) as bundle:
            begin = b.read(cursor, I64)
            end = begin + b.read(bundles, I16, bundle + ROW_BUNDLE) * ROW_BUNDLE
            b.put(end, cursor)
            total = b.holding(floats(None))
            with b.each(begin, end, ROW_BUNDLE) as index:
                columns = [
                    column
                    for i in range(0, ROW_BUNDLE, 2)
                    for column in b.read_several(offsets, index + i, 2)
                ]
                b.fma(b.get(values, floats, index), b.gather(x, columns), total)
            for lane in range(ROW_BUNDLE):
                row = chunk * job.chunk + b.read(bundles, I16, bundle + lane)
                with b.if_then(row < job.outputs, likely=True):
                    product = b.extract_element(b.get(total, floats), I32(lane))
                    b.put(b.fadd(product, b.get(bias, F32, row)), y, row)
    return b.finish()
