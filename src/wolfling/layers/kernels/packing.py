"""Moves a tile between the caller's tensors, which may have any strides, and whole vectors.

Where positions are neighbours in memory, as in torch's default layout, vectors are copied whole.
Where channels are, as in a linear layer's rows, they are transposed. Any other layout is copied
one number at a time. Four channels go together, so that few lines of the cache are in use at once.
"""

from llvmlite import ir

from wolfling.jit.builder import F32, I32, I64, POINTER, Register, vector
from wolfling.layers.job import QUAD
from wolfling.layers.kernels.locating import RUN_STEPS, Tables, lane_step, read_run
from wolfling.layers.kernels.writer import Int, Writer

_AHEAD = 16  # Channels.


def write_pack(module: ir.Module, lanes: int) -> ir.Function:
    """`pack(x, count, depth, scratch, packed)` copies `count` channels of a tile."""
    b = Writer(module, "pack", lanes, POINTER, I64, I64, POINTER, POINTER)
    x, count, depth, scratch, packed = b.arguments
    tables, spacing = Tables.at(b, scratch), b.job.planes * b.job.pitch * lanes
    for step in RUN_STEPS:
        with b.if_then(lane_step(b).equals(step) & (b.job.in_channel >= 2)):
            with b.each(0, count, QUAD) as first:
                channels = _quad(first, count)
                inputs = [b.floats_on(x, channel * b.job.in_channel) for channel in channels]
                homes = [b.floats_on(packed, channel * spacing) for channel in channels]
                _pack_runs(b, inputs, homes, tables.runs, step)
            b.ret_void()
    with b.each(0, depth + b.job.halo) as j, b.each(0, b.job.planes) as plane:
        slot = (plane * b.job.pitch + j) * lanes
        source = b.read(tables.sources, b.ints, slot)
        _pack_lanes(b, x, count, source, b.floats_on(packed, slot), spacing)
    return b.finish()


def _pack_runs(
    b: Writer, inputs: list[Register], homes: list[Register], runs: Register, step: int
) -> None:
    """Each run is one masked load, which touches no memory outside its lanes."""
    wide = vector(F32, step * b.lanes)
    bits = vector(I32, wide.count)([(i % step == 0) << (i // step) for i in range(wide.count)])
    with b.each(1, b.read(runs, I32) + 1) as number:
        run = read_run(b, runs, number)
        touched = (run.lanes & bits) >= 1
        loaded = (b.get(x, wide, run.origin, touched) for x in inputs)
        values = [b.shuffle(value, value, range(0, wide.count, step)) for value in loaded]
        with b.if_else(run.is_later.equals(0)) as (first, later):
            with first:
                for value, home in zip(values, homes, strict=True):
                    b.put(value, home, run.slot)
            with later:  # The other lanes are zero. A select would become a slow masked store.
                for value, home in zip(values, homes, strict=True):
                    b.put(b.read(home, b.ints, run.slot) | b.bitcast(value, b.ints), home, run.slot)


def _pack_lanes(
    b: Writer, x: Register, count: Int, source: Int, home: Register, spacing: Int
) -> None:
    """Read each lane from its own address, four channels at a time if they are neighbours."""
    inside, places = source >= 0, [source.max(0).lane(i) for i in range(b.lanes)]
    whole = _transposable(b, count, b.job.in_channel)
    with b.each(0, whole, QUAD) as channel:
        quads = [b.get(b.floats_on(x, channel), vector(F32, QUAD), place) for place in places]
        for i, value in enumerate(_transpose(b, [_join(b, quads[i::QUAD]) for i in range(QUAD)])):
            b.put(b.select(inside, value, b.floats(None)), home, (channel + i) * spacing)
    with b.each(whole, count) as channel:
        value = b.gather(b.floats_on(x, channel * b.job.in_channel), places)
        b.put(b.select(inside, value, b.floats(None)), home, channel * spacing)


def write_unpack(module: ir.Module, lanes: int) -> ir.Function:
    """`unpack(sums, count, depth, scratch, y)` writes `count` channels of a tile."""
    b = Writer(module, "unpack", lanes, POINTER, I64, I64, POINTER, POINTER)
    sums, count, depth, scratch, y = b.arguments
    targets, spacing = Tables.at(b, scratch).targets, depth * lanes
    whole = _transposable(b, count, b.job.out_channel)
    with b.each(0, spacing, lanes) as slot:
        places = [b.read(targets, I32, slot + lane) for lane in range(lanes)]
        with b.each(0, whole, QUAD) as first:
            rows = [b.get(sums, b.floats, (first + i) * spacing + slot) for i in range(QUAD)]
            rows = _transpose(b, rows)
            for lane, place in reversed([*enumerate(places)]):
                row, start = rows[lane % QUAD], lane - lane % QUAD
                b.put(b.shuffle(row, row, range(start, start + QUAD)), b.floats_on(y, first), place)
    with b.each(whole, count, QUAD) as first:
        channels = _quad(first, count)
        homes = [b.floats_on(sums, channel * spacing) for channel in channels]
        outputs = [b.floats_on(y, channel * b.job.out_channel) for channel in channels]
        with b.each(0, spacing, lanes) as slot:
            _unpack_planes(b, homes, outputs, targets, slot)
    return b.finish()


def _unpack_planes(
    b: Writer, homes: list[Register], outputs: list[Register], targets: Register, slot: Int
) -> None:
    """A vector that a line's end breaks goes one lane at a time: masked stores are slow on AMD."""
    start = b.read(targets, I32, slot)
    in_line = b.bits_of((b.read(targets, b.ints, slot) - b.iota).equals(start))
    for y in outputs:  # Another core may hold the line, and stores alone would wait one by one.
        b.prefetch(b.floats_on(y, start + b.job.out_channel * _AHEAD), write=True)
    with b.if_else(in_line.equals(2**b.lanes - 1)) as (unbroken, broken):
        with unbroken:
            for home, y in zip(homes, outputs, strict=True):
                b.put(b.get(home, b.floats, slot), y, start)
        with broken:
            for lane in (slot + i for i in reversed(range(b.lanes))):
                place = b.read(targets, I32, lane)
                for home, y in zip(homes, outputs, strict=True):
                    b.put(b.get(home, F32, lane), y, place)


def _quad(first: Int, count: Int) -> list[Int]:
    """Return four channels. Past the end, the last one is repeated."""
    return [(first + i).min(count - 1) for i in range(QUAD)]


def _transposable(b: Writer, count: Int, stride: Int) -> Register:
    return b.select(stride.equals(1), count & -QUAD, I64(0))


def _join(b: Writer, parts: list[Register]) -> Register:
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [
            b.shuffle(low, high, lanes) for low, high in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _transpose(b: Writer, rows: list[Register]) -> list[Register]:
    """Transpose each 4 × 4 square of four vectors, by interleaving them twice."""
    halves = [
        [
            start + i + side
            for start in range(0, b.lanes, QUAD)
            for i in pair
            for side in (0, b.lanes)
        ]
        for pair in ((0, 1), (2, 3))
    ]
    for _ in range(2):
        rows = [b.shuffle(rows[i], rows[i + 2], half) for i in (0, 1) for half in halves]
    return rows
