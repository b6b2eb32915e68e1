"""Moves a tile between the caller's tensors, which may have any strides, and whole vectors."""

from llvmlite import ir

from wolfling.inference.job import QUAD
from wolfling.inference.kernels.writer import Int, Writer
from wolfling.jit.builder import F32, I1, I64, POINTER, Register, vector


def write_locate(module: ir.Module, lanes: int) -> ir.Function:
    """`locate(tile, depth, sources, targets)` finds where each lane of a tile is read and written.

    A source is -1 in the padding. Lanes past the last site repeat it, and the last band overlaps
    the one before, so every lane has a real target, and repeats write the same number.
    """
    b = Writer(module, "locate", lanes, I64, I64, POINTER, POINTER)
    job, (tile, depth, sources, targets) = b.job, b.arguments
    with b.each(0, depth + job.halo) as j:
        site = (b.iota + (tile * job.tile_step + j * job.vector_step)).min(job.sites - 1)
        line, x = divmod(site, job.out_width)
        image, band = divmod(line, job.bands)
        y = (band * job.band_height).min(job.out_height - job.band_height)
        y += b.select(job.vector_step.equals(0), j, I64(0))
        b.put(image * job.out_image + y * job.out_y + x * job.out_x, targets, j * lanes)
        with b.each(0, job.planes) as plane:
            down, across = divmod(plane, job.kernel_width)
            row = y * job.stride_y + (down * job.dilation_y - job.padding_y)
            column = x * job.stride_x + (across * job.dilation_x - job.padding_x)
            inside = (row >= 0) & (row < job.height) & (column >= 0) & (column < job.width)
            source = image * job.in_image + row * job.in_y + column * job.in_x
            slot = plane * job.pitch + j
            b.put(b.select(inside, source, b.convert(-1, b.ints)), sources, slot * lanes)
    return b.finish()


def write_pack(module: ir.Module, lanes: int) -> ir.Function:
    """`pack(x, count, depth, sources, packed)` copies `count` channels of a tile."""
    b = Writer(module, "pack", lanes, POINTER, I64, I64, POINTER, POINTER)
    job, (x, count, depth, sources, packed) = b.job, b.arguments
    spacing = job.planes * job.pitch * lanes
    with b.each(0, depth + job.halo) as j, b.each(0, job.planes) as plane:
        slot = (plane * job.pitch + j) * lanes
        source, home = b.read(sources, b.ints, slot), b.floats_on(packed, slot)
        with b.if_else((job.in_x * job.stride_x).equals(1)) as (in_runs, apart):
            with in_runs:
                _pack_runs(b, x, count, source, home, spacing)
            with apart:
                _pack_lanes(b, x, count, source, home, spacing)
    return b.finish()


def _pack_runs(
    b: Writer, x: Register, count: Int, source: Int, home: Register, spacing: Int
) -> None:
    """Neighbouring lanes are neighbours in memory, until a line ends. Each such run is one load."""
    bits, origins = ir.IntType(b.lanes), source - b.iota

    def copy_run(left: Int, merge: bool) -> Int:
        first = b.intrinsic("cttz", bits, b.bitcast(left, bits), I1(0))
        origin = origins.lane(Int(b, first) & (b.lanes - 1))
        run = origins.equals(origin) & left
        with b.each(0, count) as channel:
            value = b.get(x, b.floats, origin + channel * b.job.in_channel, run)
            if merge:
                value = b.select(run, value, b.get(home, b.floats, channel * spacing))
            b.put(value, home, channel * spacing)
        return left ^ run

    left = b.holding(b.zext(copy_run(source >= 0, merge=False), b.ints))
    with b.repeat_while(lambda: b.any(b.read(left, b.ints).equals(1))):
        b.put(b.zext(copy_run(b.read(left, b.ints).equals(1), merge=True), b.ints), left)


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
    """`unpack(sums, count, depth, targets, y)` writes `count` channels of a tile."""
    b = Writer(module, "unpack", lanes, POINTER, I64, I64, POINTER, POINTER)
    job, (sums, count, depth, targets, y) = b.job, b.arguments
    spacing = depth * lanes
    with b.each(0, depth) as j:
        target, home = b.read(targets, b.ints, j * lanes), b.floats_on(sums, j * lanes)
        places = [target.lane(i) for i in range(lanes)]
        with b.if_else(b.any((target - b.iota).equals(places[0]) ^ 1)) as (apart, one_run):
            with one_run, b.each(0, count) as channel:
                value = b.get(home, b.floats, channel * spacing)
                b.put(value, y, places[0] + channel * job.out_channel)
            with apart:
                _unpack_lanes(b, home, count, places, y, spacing)
    return b.finish()


def _unpack_lanes(
    b: Writer, home: Register, count: Int, places: list[Int], y: Register, spacing: Int
) -> None:
    """The reverse of `_pack_lanes`. It also serves broken runs: masked stores are slow on AMD."""
    whole = _transposable(b, count, b.job.out_channel)
    with b.each(0, whole, QUAD) as channel:
        rows = _transpose(b, [b.get(home, b.floats, (channel + i) * spacing) for i in range(QUAD)])
        for lane, place in enumerate(places):
            row, start = rows[lane % QUAD], lane - lane % QUAD
            b.put(b.shuffle(row, row, range(start, start + QUAD)), b.floats_on(y, channel), place)
    with b.each(whole, count) as channel:
        for lane, place in enumerate(places):
            value = b.get(home, F32, channel * spacing + lane)
            b.put(value, b.floats_on(y, channel * b.job.out_channel), place)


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
