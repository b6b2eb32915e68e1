"""Moves a tile between the caller's tensors, which may have any strides, and full vectors.

Where positions are neighbours in memory, as in torch's default layout, vectors are copied at once.
Where channels are, as in a linear layer's rows, they are transposed. Any other layout is copied
one number at a time. Four channels go together, so that few lines of the cache are in use at once.
"""

from llvmlite import ir

from wolfling.jit.function import Function
from wolfling.jit.values import F32, I32, I64, POINTER, Value, maximum, minimum, vector, where
from wolfling.kernels.sparse.job import QUAD, TileJob
from wolfling.kernels.sparse.locating import RUN_STEPS, Run, Scratch, lane_step, read_job

_AHEAD = 16  # Channels.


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
        for i, value in enumerate(_transpose([_join(quads[i::QUAD]) for i in range(QUAD)])):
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
    with f.loop(0, spacing, lanes) as slot:
        indices = [f.get(targets, I32, slot + lane).unsigned() for lane in range(lanes)]
        with f.loop(0, transposed, QUAD) as first:
            rows = [f.get(sums, floats, (first + i) * spacing + slot) for i in range(QUAD)]
            rows = _transpose(rows)
            for lane in reversed(range(lanes)):
                square = lane - lane % QUAD
                quad = rows[lane % QUAD].shuffle(range(square, square + QUAD))
                f.put(quad, f.at(y, F32, first), indices[lane])
    with f.loop(transposed, count, QUAD) as first:
        channels = _quad(first, count)
        homes = [f.at(sums, F32, channel * spacing) for channel in channels]
        outputs = [f.at(y, F32, channel * stride) for channel in channels]
        with f.loop(0, spacing, lanes) as slot:
            _unpack_planes(f, homes, outputs, stride, targets, slot, lanes)
    return f.finish(internal=True)


def _unpack_planes(
    f: Function,
    homes: list[Value],
    outputs: list[Value],
    stride: Value,
    targets: Value,
    slot: Value,
    lanes: int,
) -> None:
    """A vector that a line's end breaks goes one lane at a time: masked stores are slow on AMD."""
    start = f.get(targets, I32, slot).unsigned()
    in_line = f.get(targets, vector(I32, lanes), slot) - f.lane_numbers(lanes) == start
    for y in outputs:  # Another core may hold the line, and stores alone would wait one by one.
        f.prefetch(f.at(y, F32, start + stride * _AHEAD), write=True)
    with f.if_else(in_line.bitmask() == 2**lanes - 1) as (unbroken, broken):
        with unbroken:
            for home, y in zip(homes, outputs, strict=True):
                f.put(f.get(home, vector(F32, lanes), slot), y, start)
        with broken:
            for lane in (slot + i for i in reversed(range(lanes))):
                index = f.get(targets, I32, lane).unsigned()
                for home, y in zip(homes, outputs, strict=True):
                    f.put(f.get(home, F32, lane), y, index)


def _quad(first: Value, count: Value) -> list[Value]:
    """Return four channels. Past the end, the last one is repeated."""
    return [minimum(first + i, count - 1) for i in range(QUAD)]


def _transposable(count: Value, stride: Value) -> Value:
    return where(stride == 1, count & -QUAD, 0)


def _join(parts: list[Value]) -> Value:
    while len(parts) > 1:
        lanes = range(2 * parts[0].lanes)
        parts = [
            low.shuffle(lanes, high) for low, high in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose each 4 × 4 square of four vectors, by interleaving them twice."""
    for _ in range(2):
        rows = [part for i in (0, 1) for part in interleave(rows[i], rows[i + 2])]
    return rows


def interleave(a: Value, b: Value) -> tuple[Value, Value]:
    """Return `a0 b0 a1 b1` and `a2 b2 a3 b3` for every four lanes."""
    squares, sides = range(0, a.lanes, QUAD), (0, a.lanes)
    low, high = (
        a.shuffle([square + i + side for square in squares for i in pair for side in sides], b)
        for pair in ((0, 1), (2, 3))
    )
    return low, high
