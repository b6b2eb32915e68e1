"""How a convolution is cut up for the vector registers and the caches.

A *tile* is up to eight vectors of output positions, which stay in registers while one row's
nonzeros pass by. The inputs that a tile needs are first *packed* into aligned vectors, a block of
channels at a time, so the arithmetic is the same for every stride, padding and memory layout.

Where the kernel's rows overlap, a tile's vectors are successive lines of a *band* of the image.
They then share their inputs: a 3 × 3 kernel packs three *planes*, one for each of its columns,
with a *halo* of two more lines, in place of nine. Otherwise each tap has a plane of its own, and a
tile is simply the next positions. A *site* is the position of a lane in its tile's first vector.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wolfling.layers.job import BUNDLE, MAX_DEPTH, OFFSET_UNIT, QUAD, RUN_WORDS
from wolfling.layers.window import Window

BLOCK_BYTES = 28 * 1024
"""A packed block all but fills the usual first-level cache, of 32 KiB."""

PANEL_BYTES = 128 * 1024
"""The sums of a *panel* of chunks, which share one packing, stay in the second-level cache."""

CHUNK = 256
"""The most rows in a chunk."""

MAX_TAPS = 1024
"""Offsets have 16 bits, and must reach every tap of one channel."""

FLAT_DEPTH = 4
"""The most vectors in a tile without bands. More would leave too few channels in a block."""


class Cut(NamedTuple):
    """One way to divide the output's positions. A line of a band has `line_sites` sites."""

    tiles: int
    vectors: int
    sites: int
    line_sites: int
    bands: int
    band_height: int


@dataclass(frozen=True)
class Tiling:
    """The choices that a layer makes once, as its schedule depends on them."""

    window: Window
    channels: int
    outputs: int
    lanes: int

    @cached_property
    def is_banded(self) -> bool:
        """Whether successive lines share at least a third of their inputs."""
        return self.window.dilation[0] == 1 and 2 * self.window.size[0] >= 3 * self.window.stride[0]

    @cached_property
    def halo(self) -> int:
        return (self.window.size[0] - 1) // self.window.stride[0] if self.is_banded else 0

    @cached_property
    def planes(self) -> int:
        return (self.window.stride if self.is_banded else self.window.size)[0] * self.window.size[1]

    @cached_property
    def pitch(self) -> int:
        """Vectors in a plane."""
        return MAX_DEPTH + self.halo if self.is_banded else FLAT_DEPTH

    @cached_property
    def block(self) -> int:
        """Channels in a block."""
        size = 4 * self.lanes * self.planes * self.pitch
        if QUAD * size > 2**16 * OFFSET_UNIT:
            return 1
        return _even_part(self.channels, max(BLOCK_BYTES // size, QUAD), QUAD)

    @cached_property
    def chunk(self) -> int:
        return chunk_size(self.outputs, BUNDLE)

    @cached_property
    def chunks(self) -> int:
        return _ceil(self.outputs, self.chunk)

    def offsets(self) -> np.ndarray:
        """Return where each column of a block finds its first vector."""
        height, width = self.window.size
        channel, y, x = np.indices((self.block, height, width)).reshape(3, -1)
        line, y = np.divmod(y, self.window.stride[0] if self.is_banded else height)
        vector = (channel * self.planes + y * width + x) * self.pitch + line
        return (vector * (4 * self.lanes // OFFSET_UNIT)).astype(np.uint16)

    def fields(self, shape: Sequence[int], nonzeros: int, workers: int) -> dict[str, int]:
        """Return the fields of a `Job` that tile an output of `(images, height, width)`."""
        cuts = self._in_bands(*shape) if self.is_banded else self._in_order(shape, workers)
        cut = min(cuts, key=lambda cut: self._cycles(cut, nonzeros, workers))
        sums = self.chunk * _ceil(cut.vectors, cut.tiles) * self.lanes
        panel = _even_part(self.chunks, max(PANEL_BYTES // (4 * sums), 1), 1)
        slots = self.planes * self.pitch
        tables = (slots + self.pitch + (slots + 1) * RUN_WORDS) * self.lanes
        scratch = tables + slots * self.block * self.lanes + panel * sums
        return cut._asdict() | {
            "scratch": _ceil(scratch, 1024) * 1024,
            "block": self.block,
            "planes": self.planes,
            "pitch": self.pitch,
            "halo": self.halo,
            "panel": panel,
            "is_banded": self.is_banded,
        }

    def _in_bands(self, images: int, height: int, width: int) -> Iterator[Cut]:
        for depth in range(1, min(MAX_DEPTH, height) + 1):
            bands = _ceil(height, depth)
            lines = images * bands
            tiles = _ceil(lines * width, self.lanes)
            # Lines start vectors of their own if that takes no more of them, as it packs faster.
            line_sites = tiles // lines * self.lanes if tiles % lines == 0 else width
            yield Cut(tiles, tiles * depth, lines * line_sites, line_sites, bands, depth)

    def _in_order(self, shape: Sequence[int], workers: int) -> Iterator[Cut]:
        sites = math.prod(shape)
        vectors = _ceil(sites, self.lanes)
        fewest = _ceil(vectors, FLAT_DEPTH)
        for tiles in range(fewest, min(fewest + workers - 1, vectors) + 1):
            yield Cut(tiles, vectors, sites, shape[2], shape[1], 1)

    def _cycles(self, cut: Cut, nonzeros: int, workers: int) -> float:
        """Estimate the busiest worker's time. The arithmetic is bound by two loads a cycle."""
        depth = cut.vectors / cut.tiles
        tiles = _ceil(cut.tiles * self.chunks, workers) / self.chunks
        arithmetic = nonzeros * (depth + 1.5) / 2 + 4 * self.outputs * depth
        packing = 3 * self.channels * self.planes * (depth + self.halo)
        return tiles * arithmetic + math.ceil(tiles) * packing


def chunk_size(outputs: int, bundle: int) -> int:
    """Cut the rows into a power of two of chunks, which threads can share evenly."""
    chunks = 1 << (_ceil(outputs, CHUNK) - 1).bit_length()
    return _ceil(outputs, chunks * bundle) * bundle


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _even_part(count: int, most: int, multiple: int) -> int:
    """Return a size, in whole `multiple`s, that cuts `count` evenly into parts of about `most`."""
    return _ceil(_ceil(count, _ceil(count, most)), multiple) * multiple
