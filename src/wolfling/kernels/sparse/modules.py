"""The LLVM modules of the sparse kernels. Each serves every layer and every shape.

An entry point takes one array of int64: the addresses of its tensors, of which the last is the
working memory, and then its job. Each thread calls a function with the job, the worker's number
and those addresses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from wolfling.jit.function import Function
from wolfling.jit.values import F32, I64, POINTER, Value, maximum, minimum, vector, where
from wolfling.kernels.sparse.job import MAX_DEPTH, QUAD, Arrays, GradientJob, RowJob, TileJob
from wolfling.kernels.sparse.locating import Scratch, read_job, write_locate
from wolfling.kernels.sparse.packing import write_pack, write_unpack
from wolfling.kernels.sparse.products import (
    each_bundle,
    multiply_row,
    write_correlate,
    write_multiply,
)
from wolfling.kernels.sparse.schedule import BUNDLE

_DEPTHS = range(1, MAX_DEPTH + 1)


def write_products(lanes: int, registers: int) -> ir.Module:
    """Write `run_tiles` and `run_row`, which take `x, values, bias, y, scratch`.

    Args:
        lanes: The floats in one of the target's vectors.
        registers: How many vector registers it has.
    """
    module = ir.Module("sparse")
    _write_entry(_write_tiles(module, lanes, registers), TileJob)
    _write_entry(_write_row(module), RowJob)
    return module


def write_gradient(lanes: int, registers: int) -> ir.Module:
    """Write `run_gradient`, which takes `x, dy, totals, scratch`, with totals for each worker."""
    module = ir.Module("sparse_gradient")
    _write_entry(_write_gradient(module, lanes, registers), TileJob)
    return module


def _write_entry(work: Function, record: type) -> None:
    """Call `work` for each worker, on torch's threads. Its job starts with such a `record`."""
    count, name = len(work.args) - 2, work.llvm.name
    each = Function(work.module, f"{name}_range", I64, I64, POINTER)
    begin, end, call = each.args
    tensors = [each.get(call, I64, i) for i in range(count)]
    with each.loop(begin, end) as worker:
        each.call(work, each.at(call, I64, count), worker, *tensors)
    each.finish()

    entry = Function(work.module, f"run_{name}", POINTER)
    (call,) = entry.args
    workers = read_job(entry, record, entry.at(call, I64, count)).work.workers
    entry.share_out(each, workers, minimum(workers - 1, 1), call)
    entry.finish()


class Panel(NamedTuple):
    """The chunks from `first` up to `end` of one tile, and the rows that they hold."""

    tile: Value
    depth: Value
    first: Value
    end: Value
    first_row: Value
    rows: Value


@contextmanager
def _each_panel(f: Function, job: TileJob[Value], worker: Value) -> Iterator[Panel]:
    """Each worker takes an equal range of the (tile, chunk) pairs, a panel at a time."""
    work, cut = job.work, job.cut
    begin, end = (cut.tiles * work.chunks * (worker + i) // work.workers for i in (0, 1))
    pair = f.variable(begin)
    with f.loop_while(lambda: pair.value < end):
        tile, first = divmod(pair.value, work.chunks)
        chunks = minimum(minimum(end - pair.value, work.chunks - first), work.panel)
        pair.value += chunks
        depth = cut.vectors * (tile + 1) // cut.tiles - cut.vectors * tile // cut.tiles
        rows = minimum(chunks * work.chunk, job.output.channels - first * work.chunk)
        yield Panel(tile, depth, first, first + chunks, first * work.chunk, rows)


class Cell(NamedTuple):
    """The pointers that `each_bundle` takes, the cell's chunk, and if it is that one's first."""

    pointers: tuple[Value, Value, Value]
    chunk: Value
    is_first: Value


def _pointers(f: Function, arrays: Arrays[Value], cell: Value) -> tuple[Value, Value, Value]:
    _, cells, bundles, offsets = (array.to(POINTER) for array in arrays)
    return f.at(cells, I64, 2 * cell), bundles, offsets


@contextmanager
def _each_cell(
    f: Function, job: TileJob[Value], panel: Panel, pack: Function, x: Value, scratch: Scratch
) -> Iterator[Cell]:
    """Pack each slab of `x` that a panel needs, and loop over the cells that read it."""

    def span_of(chunk: Value) -> list[Value]:
        return [f.get(job.arrays.spans.to(POINTER), I64, 3 * chunk + i) for i in range(3)]

    lowest, highest = f.variable(job.input.channels), f.variable(0)
    with f.loop(panel.first, panel.end) as chunk:
        first, end, _ = span_of(chunk)
        lowest.value, highest.value = minimum(lowest.value, first), maximum(highest.value, end)
    with f.loop(lowest.value, highest.value) as slab:
        channel = slab * job.packing.channels
        count = minimum(job.packing.channels, job.input.channels - channel)
        channels = f.at(x, F32, channel * job.input.channel_stride)
        f.call(pack, f.args[0], channels, count, panel.depth, scratch.sources)
        with f.loop(panel.first, panel.end) as chunk:
            first, end, first_cell = span_of(chunk)
            with f.if_then((first <= slab) & (slab < end)):
                yield Cell(
                    _pointers(f, job.arrays, first_cell + slab - first), chunk, slab == first
                )


def _own_scratch(
    f: Function, job: TileJob[Value], worker: Value, memory: Value, lanes: int
) -> Scratch:
    scratch = Scratch.at(f, f.at(memory, F32, worker * job.work.scratch), job, lanes)
    f.put(f.convert(0, vector(F32, MAX_DEPTH * lanes)), scratch.zeros)
    return scratch


def _write_tiles(module: ir.Module, lanes: int, registers: int) -> Function:
    locate, pack = write_locate(module, lanes), write_pack(module, lanes)
    unpack = write_unpack(module, lanes)
    multiply = {depth: write_multiply(module, lanes, registers, depth) for depth in _DEPTHS}

    f = Function(module, "tiles", POINTER, I64, *[POINTER] * 5)
    address, worker, x, values, bias, y, memory = f.args
    job: TileJob[Value] = read_job(f, TileJob, address)
    scratch = _own_scratch(f, job, worker, memory, lanes)

    with _each_panel(f, job, worker) as panel:

        def sums_of(row: Value) -> Value:
            return f.at(scratch.end, F32, (row - panel.first_row) * panel.depth * lanes)

        f.call(locate, address, panel.tile, panel.depth, scratch.sources)
        with _each_cell(f, job, panel, pack, x, scratch) as cell:
            row = cell.chunk * job.work.chunk
            biases = f.at(bias, F32, row), where(cell.is_first, job.output.channels - row, 0)
            arguments = *cell.pointers, scratch.zeros, sums_of(row), values, *biases
            for depth, function in multiply.items():
                with f.if_then(panel.depth == depth):
                    f.call(function, *arguments)
        # Workers share the cache lines where their tiles meet, so each starts at another row.
        skipped = (panel.rows * worker // job.work.workers) & -QUAD
        later = panel.first_row + skipped, panel.rows - skipped
        for row, count in (later, (panel.first_row, skipped)):
            outputs = f.at(y, F32, row * job.output.channel_stride)
            f.call(unpack, address, sums_of(row), count, panel.depth, scratch.sources, outputs)
    return f.finish(internal=True)


def _write_gradient(module: ir.Module, lanes: int, registers: int) -> Function:
    locate, pack = write_locate(module, lanes), write_pack(module, lanes)
    correlate = {depth: write_correlate(module, lanes, registers, depth) for depth in _DEPTHS}

    f = Function(module, "gradient", POINTER, I64, *[POINTER] * 4)
    address, worker, x, dy, all_totals, memory = f.args
    job, backward, slots = read_job(f, GradientJob, address)
    backward_address = f.at(address, I64, sum(map(len, job)))
    scratch = _own_scratch(f, job, worker, memory, lanes)
    dy_scratch = Scratch.at(f, scratch.end, backward, lanes)
    totals, spacing = f.at(all_totals, F32, worker * slots), backward.packing.pitch * lanes

    with _each_panel(f, job, worker) as panel:
        f.call(locate, backward_address, panel.tile, panel.depth, dy_scratch.sources)
        rows = f.at(dy, F32, panel.first_row * job.output.channel_stride)
        f.call(pack, backward_address, rows, panel.rows, panel.depth, dy_scratch.sources)
        f.call(locate, address, panel.tile, panel.depth, scratch.sources)
        with _each_cell(f, job, panel, pack, x, scratch) as cell:
            row = (cell.chunk - panel.first) * job.work.chunk
            gradients = f.at(dy_scratch.packed, F32, row * spacing)
            for depth, function in correlate.items():
                with f.if_then(panel.depth == depth):
                    f.call(function, *cell.pointers, scratch.zeros, totals, gradients, spacing)
    return f.finish(internal=True)


def _write_row(module: ir.Module) -> Function:
    """The row of input is one slab. It is copied behind a zero, which the padding reads."""
    f = Function(module, "row", POINTER, I64, *[POINTER] * 5)
    address, worker, x, values, bias, y, memory = f.args
    job: RowJob[Value] = read_job(f, RowJob, address)
    work = job.work

    inputs = f.at(memory, F32, worker * work.scratch)
    f.put(f.convert(0, F32), inputs)
    f.move(x, f.at(inputs, F32, 1), 4 * job.inputs)
    begin, end = (work.chunks * (worker + i) // work.workers for i in (0, 1))
    with f.loop(begin, end) as chunk, each_bundle(f, *_pointers(f, job.arrays, chunk)) as bundle:
        sums = multiply_row(f, bundle, inputs, values)
        for member in range(BUNDLE):
            row = chunk * work.chunk + bundle.row(member)
            with f.if_then(row < job.outputs, likely=True):
                f.put(sums.lane(member) + f.get(bias, F32, row), y, row)
    return f.finish(internal=True)
