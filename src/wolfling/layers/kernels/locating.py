"""Finds where each lane of a tile is read and written, once for all of its channels."""

from typing import NamedTuple

from llvmlite import ir

from wolfling.jit.builder import I1, I32, I64, POINTER, Register
from wolfling.layers.job import RUN_WORDS
from wolfling.layers.kernels.writer import Int, Writer

RUN_STEPS = (1, 2)
"""The distances between neighbouring lanes, in floats, that one load and a shuffle can serve."""


class Tables(NamedTuple):
    """Arrays of int32 at the start of a worker's scratch memory, then the first float after them.

    Attributes:
        sources: For each packed vector, its lanes' places in the input. -1 is the padding.
        targets: For each of the tile's vectors, its lanes' places in the output.
        runs: The number of runs, and then each `Run`.
    """

    sources: Register
    targets: Register
    runs: Register
    end: Register

    @classmethod
    def at(cls, b: Writer, scratch: Register) -> "Tables":
        """The layout that `Tiling` makes room for."""
        lanes = b.job.planes * b.job.pitch * b.lanes
        targets = b.floats_on(scratch, lanes)
        runs = b.floats_on(targets, b.job.pitch * b.lanes)
        return cls(scratch, targets, runs, b.floats_on(runs, (lanes + b.lanes) * RUN_WORDS))


class Run(NamedTuple):
    """The lanes of a packed vector that come from one line of the input.

    Attributes:
        slot: The vector's place in a packed channel.
        origin: Where lane 0 would lie in the input.
        lanes: One bit for each lane.
        is_later: Whether an earlier run has filled other lanes of the vector.
    """

    slot: Int
    origin: Int
    lanes: Int
    is_later: Int


def lane_step(b: Writer) -> Int:
    return b.job.in_x * b.job.stride_x


def write_locate(module: ir.Module, lanes: int) -> ir.Function:
    """`locate(tile, depth, scratch)` fills the `Tables`.

    The last band overlaps the one before, and computes the same numbers. A spare lane, past the
    last site or the end of a line, reads nothing. It has the target of the last real lane in its
    vector, which is written after it.
    """
    b = Writer(module, "locate", lanes, I64, I64, POINTER)
    job, (tile, depth, scratch) = b.job, b.arguments
    tables = Tables.at(b, scratch)
    b.put(I32(0), tables.runs)
    first = Int(b, b.select(job.is_banded.equals(1), tile, job.vectors * tile // job.tiles))
    with b.each(0, depth + job.halo) as j:
        in_band = job.is_banded * j
        site = b.iota + (first + j - in_band) * lanes
        line, x = divmod(site.min(job.sites - 1), job.line_sites)
        is_real = (site < job.sites) & (x < job.out_width)
        x = x.min(job.out_width - 1)
        image, band = divmod(line, job.bands)
        y = (band * job.band_height).min(job.out_height - job.band_height)
        y += in_band
        b.put(image * job.out_image + y * job.out_y + x * job.out_x, tables.targets, j * lanes)
        with b.each(0, job.planes) as plane:
            down, across = divmod(plane, job.kernel_width)
            row = y * job.stride_y + (down * job.dilation_y - job.padding_y)
            column = x * job.stride_x + (across * job.dilation_x - job.padding_x)
            inside = (row >= 0) & (row < job.height) & (column >= 0) & (column < job.width)
            inside &= is_real
            source = image * job.in_image + row * job.in_y + column * job.in_x
            slot = (plane * job.pitch + j) * lanes
            b.put(b.select(inside, source, b.convert(-1, b.ints)), tables.sources, slot)
            with b.if_then(lane_step(b) < max(RUN_STEPS) + 1):
                _list_runs(b, slot, source, inside, tables.runs)
    return b.finish()


def _list_runs(b: Writer, slot: Int, source: Int, inside: Int, runs: Register) -> None:
    """Append a vector's runs. One that lies wholly in the padding has one run, of no lanes."""
    origins = source - b.iota * lane_step(b)
    left, is_later = b.holding(b.bits_of(inside)), b.holding(I64(0))
    with b.repeat_while(lambda: b.read(is_later, I64).equals(0) | (b.read(left, I64) >= 1)):
        first = Int(b, b.intrinsic("cttz", I64, b.read(left, I64), I1(0)))
        origin = origins.lane(first & (b.lanes - 1))
        bits = b.bits_of(origins.equals(origin)) & b.read(left, I64)
        count = b.read(runs, I32) + 1
        for word, value in enumerate(Run(slot, origin, bits, b.read(is_later, I64))):
            b.put(b.trunc(value, I32), runs, count * RUN_WORDS + word)
        b.put(b.trunc(count, I32), runs)
        b.put(b.read(left, I64) ^ bits, left)
        b.put(I64(1), is_later)


def read_run(b: Writer, runs: Register, number: Int) -> Run:
    """Return a run. They are numbered from 1."""
    words = (b.get(runs, I32, number * RUN_WORDS + word) for word in range(RUN_WORDS))
    return Run._make(Int(b, b.sext(word, I64)) for word in words)
