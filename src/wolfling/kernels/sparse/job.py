"""What Python tells a kernel, which reads the same records back from an array of int64.

`tiling.py` and `schedule.py` explain the words.
"""

import struct
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar, get_origin

N = TypeVar("N")
"""An `int` in Python, and a `Value` in a kernel."""

MAX_DEPTH = 8
"""The most vectors in a tile."""

QUAD = 4
"""Channels that are transposed at once. Every target shuffles cheaply within 128 bits."""

RUN_WORDS = 4
"""The 32-bit words that describe a run of lanes."""

OFFSET_UNIT = 8
"""The tiled kernels' offsets count this many bytes, the largest scale of an x86 address."""


class Arrays(NamedTuple, Generic[N]):
    """The addresses of a `Schedule`'s arrays."""

    spans: N
    cells: N
    bundles: N
    offsets: N


class Work(NamedTuple, Generic[N]):
    """How threads share the rows.

    Attributes:
        chunk: Rows in a chunk.
        panel: The most chunks that share one packing of the input.
        scratch: The floats of working memory that each worker has to itself.
    """

    chunk: N
    chunks: N
    panel: N
    workers: N
    scratch: N


class Packing(NamedTuple, Generic[N]):
    """The shape of a packed slab.

    Attributes:
        pitch: Vectors in a plane.
        halo: How many more of them are filled than the tile has.
        skips_repeats: Whether lines that the band before has covered are packed as zeros.
    """

    channels: N
    planes: N
    pitch: N
    halo: N
    skips_repeats: N


class Cut(NamedTuple, Generic[N]):
    """One way to divide the output's positions into tiles, which share the vectors evenly.

    Attributes:
        line_sites: Sites in one line of a band, spare ones included.
        bands: Bands in one image. Without bands, each line counts as one.
    """

    tiles: N
    vectors: N
    sites: N
    line_sites: N
    is_banded: N
    bands: N
    band_height: N


class Axis(NamedTuple, Generic[N]):
    """A `Window` along one axis."""

    size: N
    stride: N
    dilation: N
    padding: N


class Images(NamedTuple, Generic[N]):
    """The shape of a batch of images, and its strides in floats."""

    batch: N
    channels: N
    height: N
    width: N
    image_stride: N
    channel_stride: N
    y_stride: N
    x_stride: N


class TileJob(NamedTuple, Generic[N]):
    """One matrix on one shape of input."""

    arrays: Arrays[N]
    work: Work[N]
    packing: Packing[N]
    cut: Cut[N]
    down: Axis[N]
    across: Axis[N]
    input: Images[N]
    output: Images[N]


class GradientJob(NamedTuple, Generic[N]):
    """The gradient of the values.

    Attributes:
        forward: The job that computed the output.
        backward: A job with the same tiles and one tap, whose input is the output's gradient.
        slots: The length of the schedule's offsets.
    """

    forward: TileJob[N]
    backward: TileJob[N]
    slots: N


class RowJob(NamedTuple, Generic[N]):
    """One matrix on a single row of input."""

    arrays: Arrays[N]
    work: Work[N]
    inputs: N
    outputs: N


def to_bytes(job: tuple[Any, ...]) -> bytes:
    numbers = list(_flatten(job))
    return struct.pack(f"{len(numbers)}q", *numbers)


def from_numbers(record: Any, numbers: Iterator[Any]) -> Any:
    """Fill a class of record with the next numbers, in the order of `to_bytes`."""
    return record._make(
        next(numbers) if field is N else from_numbers(get_origin(field), numbers)
        for field in record.__annotations__.values()
    )


def _flatten(record: tuple[Any, ...]) -> Iterator[int]:
    for field in record:
        if isinstance(field, tuple):
            yield from _flatten(field)
        else:
            yield field
