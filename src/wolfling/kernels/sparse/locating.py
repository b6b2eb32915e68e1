"""Finds where each lane of a tile is read and written, once for all of its channels."""

import itertools
from typing import Any, NamedTuple

from llvmlite import ir

from wolfling.jit.function import Function
from wolfling.jit.values import F32, I32, I64, POINTER, Value, minimum, vector, where
from wolfling.kernels.sparse.job import MAX_DEPTH, RUN_WORDS, TileJob, from_numbers

RUN_STEPS = (1, 2)
"""The distances between neighbouring lanes, in floats, that one load and a shuffle can serve."""


def read_job(f: Function, record: type, address: Value) -> Any:
    """Load a record of `job.py`. The optimiser drops the fields that go unused."""
    return from_numbers(record, (f.get(address, I64, i) for i in itertools.count()))


class Scratch(NamedTuple):
    """The working memory for packing a tile. Its tables hold int32.

    Attributes:
        sources: For each packed vector, its lanes' indices in the input. -1 is the padding.
        targets: For each of the tile's vectors, its lanes' indices in the output.
        runs: The number of runs, and then each `Run`.
        zeros: A tile of zeros, from which a schedule's offsets count.
        packed: The slab.
        end: The first float after all that.
    """

    sources: Value
    targets: Value
    runs: Value
    zeros: Value
    packed: Value
    end: Value

    @classmethod
    def at(cls, f: Function, start: Value, job: TileJob[Value], lanes: int) -> "Scratch":
        slots = job.packing.planes * job.packing.pitch
        targets = f.at(start, F32, slots * lanes)
        runs = f.at(targets, F32, job.packing.pitch * lanes)
        zeros = f.at(runs, F32, (slots + 1) * RUN_WORDS * lanes)
        packed = f.at(zeros, F32, MAX_DEPTH * lanes)
        end = f.at(packed, F32, job.packing.channels * slots * lanes)
        return cls(start, targets, runs, zeros, packed, end)


class Run(NamedTuple):
    """The lanes of a packed vector that come from one line of the input.

    Attributes:
        slot: The vector's index in a packed channel.
        origin: Where lane 0 would lie in the input.
        lanes: One bit for each lane.
        is_later: Whether an earlier run has filled other lanes of the vector.
    """

    slot: Value
    origin: Value
    lanes: Value
    is_later: Value

    @classmethod
    def read(cls, f: Function, runs: Value, number: Value) -> "Run":
        """Load a run. They are numbered from 1."""
        return cls._make(f.get(runs, I32, number * RUN_WORDS + i) for i in range(RUN_WORDS))


def lane_step(job: TileJob[Value]) -> Value:
    return job.input.x_stride * job.across.stride


def write_locate(module: ir.Module, lanes: int) -> Function:
    """`locate(job, tile, depth, scratch)` fills the tables of a `Scratch`.

    The last band overlaps the one before, and computes the same numbers. A spare lane, past the
    last site or the end of a line, reads nothing. It has the target of the last real lane in its
    vector, which is written after it.
    """
    f = Function(module, "locate", POINTER, I64, I64, POINTER)
    address, tile, depth, start = f.args
    job: TileJob[Value] = read_job(f, TileJob, address)
    scratch = Scratch.at(f, start, job, lanes)
    _, _, packing, cut, down, across, source, target = job

    f.put(f.convert(0, I32), scratch.runs)
    first = where(cut.is_banded, tile, cut.vectors * tile // cut.tiles)
    with f.loop(0, depth + packing.halo) as j:
        in_band = cut.is_banded * j
        site = f.lane_numbers(lanes) + (first + j - in_band) * lanes
        line, x = divmod(minimum(site, cut.sites - 1), cut.line_sites)
        is_real = (site < cut.sites) & (x < target.width)
        x = minimum(x, target.width - 1)
        image, band = divmod(line, cut.bands)
        y = minimum(band * cut.band_height, target.height - cut.band_height) + in_band
        is_real &= y >= band * cut.band_height * packing.skips_repeats
        written = image * target.image_stride + y * target.y_stride + x * target.x_stride
        f.put(written, scratch.targets, j * lanes)
        with f.loop(0, packing.planes) as plane:
            tap_y, tap_x = divmod(plane, across.size)
            row = y * down.stride + (tap_y * down.dilation - down.padding)
            column = x * across.stride + (tap_x * across.dilation - across.padding)
            is_inside = (row >= 0) & (row < source.height) & (column >= 0) & (column < source.width)
            is_inside &= is_real
            read = image * source.image_stride + row * source.y_stride + column * source.x_stride
            slot = (plane * packing.pitch + j) * lanes
            f.put(where(is_inside, read, f.convert(-1, vector(I32, lanes))), scratch.sources, slot)
            with f.if_then(lane_step(job) <= max(RUN_STEPS)):
                origins = read - f.lane_numbers(lanes) * lane_step(job)
                _list_runs(f, slot, origins, is_inside, scratch.runs)
    return f.finish(internal=True)


def _list_runs(f: Function, slot: Value, origins: Value, is_inside: Value, runs: Value) -> None:
    """Append a vector's runs. One that lies all in the padding has one run, of no lanes."""
    left, is_later = f.variable(is_inside.bitmask()), f.variable(0)
    with f.loop_while(lambda: (is_later.value == 0) | (left.value != 0)):
        origin = origins.lane(left.value.trailing_zeros() & (origins.lanes - 1))
        bits = (origins == origin).bitmask() & left.value
        count = f.get(runs, I32) + 1
        for word, value in enumerate(Run(slot, origin, bits, is_later.value)):
            f.put(value.to(I32), runs, count * RUN_WORDS + word)
        f.put(count, runs)
        left.value ^= bits
        is_later.value = 1
