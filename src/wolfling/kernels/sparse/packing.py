"""Moves a tile between the caller's tensors, which may have any strides, and full vectors.

Where positions are neighbours in memory, as in torch's default layout, vectors are copied at once.
Where channels are, as in a linear layer's rows, they are transposed. Any other layout is copied
one number at a time. Four channels go together, so that few lines of the cache are in use at once.
"""

from typing import NamedTuple

from llvmlite import ir

from wolfling.jit.function import Function
from wolfling.jit.values import (
    F32,
    I1,
    I32,
    I64,
    POINTER,
    Value,
    maximum,
    minimum,
    vector,
    where,
)
from wolfling.kernels.sparse.job import QUAD, TileJob
from wolfling.kernels.sparse.locating import RUN_STEPS, Run, Scratch, lane_step, read_job
from wolfling.kernels.sparse.shuffles import from_quads, to_columns

# How many channels ahead the output is prefetched, where they are planes and where neighbours.
_AHEAD, _AHEAD_IN_ROW = 16, 128


def write_pack(module: ir.Module, lanes: int) -> Function:
    """`pack(job, x, count, depth, scratch)` copies `count` channels of a tile into the slab."""
    f = Function(module, "pack", POINTER, POINTER, I64, I64, POINTER)
    address, x, count, depth, start = f.args
    job: TileJob[Value] = read_job(f, TileJob, address)
    scratch, packing = Scratch.at(f, start, job, lanes), job.packing
    stride, spacing = job.input.channel_stride, packing.planes * packing.pitch * lanes
    for step in RUN_STEPS:
        with f.if_then((lane_step(job) == step) & (stride >= 2)):
            with f.loop(0, count, QUAD) as first:
                channels = _quad(first, count)
                inputs = [f.at(x, F32, channel * stride) for channel in channels]
                homes = [f.at(scratch.packed, F32, channel * spacing) for channel in channels]
                _pack_runs(f, inputs, homes, scratch.runs, step, lanes)
            f.leave()
    with f.loop(0, depth + packing.halo) as j, f.loop(0, packing.planes) as plane:
        slot = (plane * packing.pitch + j) * lanes
        sources = f.get(scratch.sources, vector(I32, lanes), slot)
        _pack_lanes(f, x, stride, count, sources, f.at(scratch.packed, F32, slot), spacing)
    return f.finish(internal=True)


def _pack_runs(
    f: Function, inputs: list[Value], homes: list[Value], runs: Value, step: int, lanes: int
) -> None:
    """Each run is one masked load, which touches no memory outside its lanes."""
    wide, ints = step * lanes, vector(I32, lanes)
    bits = f.convert([(i % step == 0) << (i // step) for i in range(wide)], vector(I32, wide))
    with f.loop(1, f.get(runs, I32).to(I64) + 1) as number:
        run = Run.read(f, runs, number)
        is_read = (bits & run.lanes) != 0
        loaded = (f.get(x, vector(F32, wide), run.origin, is_read) for x in inputs)
        values = [value.shuffle(range(0, wide, step)) for value in loaded]
        with f.if_else(run.is_later == 0) as (first, later):
            with first:
                for value, home in zip(values, homes, strict=True):
                    f.put(value, home, run.slot)
            with later:  # The other lanes are zero. A select would become a slow masked store.
                for value, home in zip(values, homes, strict=True):
                    f.put(f.get(home, ints, run.slot) | value.view(ints), home, run.slot)


def _pack_lanes(
    f: Function, x: Value, stride: Value, count: Value, sources: Value, home: Value, spacing: Value
) -> None:
    """Read each lane from its own address, four channels at a time if they are neighbours."""
    is_inside, safe = sources >= 0, maximum(sources, 0)
    indices = [safe.lane(i).to(I64) for i in range(sources.lanes)]
    transposed = _transposable(count, stride)
    with f.loop(0, transposed, QUAD) as channel:
        quads = [f.get(f.at(x, F32, channel), vector(F32, QUAD), index) for index in indices]
        for i, value in enumerate(from_quads(quads)):
            f.put(where(is_inside, value, 0), home, (channel + i) * spacing)
    with f.loop(transposed, count) as channel:
        value = f.gather(f.at(x, F32, channel * stride), indices)
        f.put(where(is_inside, value, 0), home, channel * spacing)


def write_unpack(module: ir.Module, lanes: int) -> Function:
    """`unpack(job, sums, count, depth, scratch, y)` writes `count` channels of a tile."""
    f = Function(module, "unpack", POINTER, POINTER, I64, I64, POINTER, POINTER)
    address, sums, count, depth, start, y = f.args
    job: TileJob[Value] = read_job(f, TileJob, address)
    targets, floats = Scratch.at(f, start, job, lanes).targets, vector(F32, lanes)
    stride, spacing = job.output.channel_stride, depth * lanes
    transposed = _transposable(count, stride)
    in_vectors = transposed & -lanes
    with f.loop(0, spacing, lanes) as slot:
        indices = [f.get(targets, I32, slot + lane).unsigned() for lane in range(lanes)]
        # Where a row's length is a power of two, narrow stores would evict each other's lines.
        for begin, end, size in ((0, in_vectors, lanes), (in_vectors, transposed, QUAD)):
            with f.loop(begin, end, size) as first:
                rows = [f.get(sums, floats, (first + i) * spacing + slot) for i in range(size)]
                for index, column in reversed([*zip(indices, to_columns(rows), strict=True)]):
                    f.put(column, f.at(y, F32, first), index)
                    if size > QUAD:
                        f.prefetch(f.at(y, F32, first + index + _AHEAD_IN_ROW), write=True)
    with f.loop(transposed, count, QUAD) as first:
        channels = _quad(first, count)
        planes = [
            _Plane(f.at(sums, F32, channel * spacing), f.at(y, F32, channel * stride))
            for channel in channels
        ]
        with f.loop(0, spacing, lanes) as slot:
            _unpack_planes(f, planes, stride, targets, slot, lanes)
    return f.finish(internal=True)


class _Plane(NamedTuple):
    """One channel's sums, and where that channel starts in the output."""

    sums: Value
    y: Value


def _unpack_planes(
    f: Function, planes: list[_Plane], stride: Value, targets: Value, slot: Value, lanes: int
) -> None:
    """Write one vector of each channel. The end of a line may break it."""
    start, indices = f.get(targets, I32, slot), f.get(targets, vector(I32, lanes), slot)
    origins = indices - f.lane_numbers(lanes)
    for _, y in planes:  # Another core may hold the line, and stores alone would wait one by one.
        f.prefetch(f.at(y, F32, start + stride * _AHEAD), write=True)

    def put_vectors(origin: Value, mask: Value | None = None) -> None:
        for sums, y in planes:
            f.put(f.get(sums, vector(F32, lanes), slot), y, origin, mask)

    def put_runs() -> None:
        is_real = indices != indices.shuffle([0, *range(lanes - 1)])
        left = f.variable(is_real.bitmask() | 1)
        with f.loop_while(lambda: left.value != 0):
            origin = origins.lane(left.value.trailing_zeros())
            bits = (origins == origin).bitmask() & left.value
            put_vectors(origin, bits.to(ir.IntType(lanes)).view(vector(I1, lanes)))
            left.value ^= bits

    def put_lanes() -> None:
        for lane in (slot + i for i in reversed(range(lanes))):
            index = f.get(targets, I32, lane).unsigned()
            for sums, y in planes:
                f.put(f.get(sums, F32, lane), y, index)

    # Before AVX-512, masked stores are slow on AMD, and Arm has none.
    has_runs = (stride != 1) & (lanes == 16)
    with f.if_else((origins != start).bitmask() == 0) as (unbroken, broken):
        with unbroken:
            put_vectors(start)
        with broken, f.if_else(has_runs) as (in_runs, in_lanes):
            with in_runs:
                put_runs()
            with in_lanes:
                put_lanes()


def _quad(first: Value, count: Value) -> list[Value]:
    """Return four channels. Past the end, the last one is repeated."""
    return [minimum(first + i, count - 1) for i in range(QUAD)]


def _transposable(count: Value, stride: Value) -> Value:
    return where(stride == 1, count & -QUAD, 0)
