"""The LLVM module of the sparse kernels. One module serves every layer and every shape."""

import ctypes

from llvmlite import ir

from wolfling.jit.builder import I64, POINTER, Builder
from wolfling.jit.compiler import Compiled
from wolfling.jit.target import host
from wolfling.layers.job import MAX_DEPTH, QUAD
from wolfling.layers.kernels.locating import Tables, write_locate
from wolfling.layers.kernels.packing import write_pack, write_unpack
from wolfling.layers.kernels.products import write_multiply, write_row
from wolfling.layers.kernels.writer import Writer


class Kernels:
    """The module, compiled for this machine."""

    def __init__(self) -> None:
        self.lanes = host().lanes
        compiled = Compiled(write_module(self.lanes, host().registers))
        self.tiles, self.row = (
            compiled.function(name, ctypes.c_char_p, *[ctypes.c_void_p] * 3)
            for name in ("run_tiles", "run_row")
        )


def write_module(lanes: int, registers: int) -> ir.Module:
    """Write `run_tiles` and `run_row`, which take `(job, x, y, scratch)`.

    Args:
        lanes: The floats in one of the target's vectors.
        registers: How many vector registers it has.
    """
    module = ir.Module("sparse")
    _write_entry(module, lanes, _write_tiles(module, lanes, registers))
    _write_entry(module, lanes, write_row(module, lanes))
    return module


def _write_entry(module: ir.Module, lanes: int, work: ir.Function) -> None:
    """Call `work(worker, x, y, scratch)` for each worker, on torch's threads."""
    b = Builder(module, f"{work.name}_range", I64, I64, POINTER)
    begin, end, shared = b.args
    job, *tensors = (b.get(shared, POINTER, i) for i in range(4))
    with b.loop(begin, end) as worker:
        b.call(work, [job, worker, *tensors])
    b.ret_void()

    entry = Writer(module, f"run_{work.name}", lanes, POINTER, POINTER, POINTER)
    shared = entry.variable(POINTER, len(entry.args))
    for i, argument in enumerate(entry.args):
        entry.put(argument, shared, i)
    workers = entry.job.workers
    entry.share_out(b.function, workers, (workers - 1).min(1), shared)
    entry.ret_void()


def _write_tiles(module: ir.Module, lanes: int, registers: int) -> ir.Function:
    """Each worker takes an equal range of the (tile, chunk) pairs, a panel of chunks at a time."""
    locate, pack, unpack = (
        write(module, lanes) for write in (write_locate, write_pack, write_unpack)
    )
    multiply = {d: write_multiply(module, lanes, registers, d) for d in range(1, MAX_DEPTH + 1)}
    b = Writer(module, "tiles", lanes, I64, POINTER, POINTER, POINTER)
    job, (worker, x, y, scratch) = b.job, b.arguments

    scratch = b.floats_on(scratch, worker * job.scratch)
    packed = Tables.at(b, scratch).end
    sums = b.floats_on(packed, job.block * job.planes * job.pitch * lanes)

    first, last = (job.tiles * job.chunks * (worker + i) // job.workers for i in (0, 1))
    cursor = b.holding(first)
    with b.repeat_while(lambda: b.read(cursor, I64) < last):
        tile, low = divmod(pair := b.read(cursor, I64), job.chunks)
        chunks = (last - pair).min(job.chunks - low).min(job.panel)
        b.put(pair + chunks, cursor)
        depth = job.vectors * (tile + 1) // job.tiles - job.vectors * tile // job.tiles
        b.run(locate, tile, depth, scratch)
        with b.each(0, (job.channels + job.block - 1) // job.block) as block:
            channel = block * job.block
            count = job.block.min(job.channels - channel)
            b.run(pack, b.floats_on(x, channel * job.in_channel), count, depth, scratch, packed)
            for known, function in multiply.items():
                with b.if_then(depth.equals(known)), b.each(0, chunks) as i:
                    part = b.floats_on(sums, i * job.chunk * known * lanes)
                    b.run(function, block, low + i, packed, part)
        row = low * job.chunk
        count = (chunks * job.chunk).min(job.outputs - row)
        # Workers share the cache lines where their tiles meet, so each starts at another row.
        start = (count * worker // job.workers) & -QUAD
        for skipped, rows in ((start, count - start), (0, start)):
            part = b.floats_on(sums, depth * lanes * skipped)
            outputs = b.floats_on(y, (row + skipped) * job.out_channel)
            b.run(unpack, part, rows, depth, scratch, outputs)
    return b.finish()
