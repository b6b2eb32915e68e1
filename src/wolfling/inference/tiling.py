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
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wolfling.inference.job import BUNDLE, MAX_DEPTH, OFFSET_UNIT, QUAD, RUN_WORDS
from wolfling.inference.window import Window

BLOCK_BYTES = 28 * 1024
"""A packed block all but fills the usual first-level cache, of 32 KiB."""

PANEL_BYTES = 192 * 1024
"""The sums of a *panel* of chunks, which share one packing, stay in the second-level cache."""

CHUNK = 256
FLAT_DEPTH = 4
MAX_TAPS = 1024
"""Offsets have 16 bits, and must reach every tap of one channel."""


@dataclass(frozen=True)
class Tiling:
    """The choices that a layer makes once, as its schedule depends on them."""

    window: Window
    channels: int
    outputs: int
    lanes: int

    @cached_property
    def is_banded(self) -> bool:
        return self.window.dilation[0] == 1 and self.window.size[0] > self.window.stride[0]

    @cached_property
    def halo(self) -> int:
        return (self.window.size[0] - 1) // self.window.stride[0] if self.is_banded else 0

    @cached_property
    def planes(self) -> int:
        return (self.window.stride if self.is_banded else self.window.size)[0] * self.window.size[1]

    @cached_property
    def max_depth(self) -> int:
        return MAX_DEPTH if self.is_banded else FLAT_DEPTH

    @cached_property
    def pitch(self) -> int:
        """Vectors in a plane."""
        return self.max_depth + self.halo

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

    def offsets(self) -> np.ndarray:
        """Return where each column of a block finds its first vector."""
        height, width = self.window.size
        channel, y, x = np.indices((self.block, height, width)).reshape(3, -1)
        line, y = np.divmod(y, self.window.stride[0] if self.is_banded else height)
        vector = (channel * self.planes + y * width + x) * self.pitch + line
        return (vector * (4 * self.lanes // OFFSET_UNIT)).astype(np.uint16)

    def fields(self, shape: Sequence[int], nonzeros: int, workers: int) -> dict[str, int]:
        """Return the fields of a `Job` that tile an output of `(images, height, width)`."""
        images, height, width = shape
        if self.is_banded:
            depths = range(1, min(self.max_depth, height) + 1)
            depth = min(depths, key=lambda depth: self._cost(shape, depth, nonzeros, workers))
            bands, band_height = _ceil(height, depth), depth
            # Lines start vectors of their own if that costs no more of them, as it is faster.
            lines, own = images * bands, _ceil(width, self.lanes)
            line_sites = (
                own * self.lanes if own * lines == _ceil(lines * width, self.lanes) else width
            )
            sites = lines * line_sites
            vectors = _ceil(sites, self.lanes) * depth
            tile_step, vector_step = self.lanes, 0
        else:
            bands, band_height, sites, line_sites = height, 1, math.prod(shape), width
            vectors = _ceil(sites, self.lanes)
            depth = _even_part(vectors, self.max_depth, 1)
            tile_step, vector_step = depth * self.lanes, self.lanes
        chunks, sums = _ceil(self.outputs, self.chunk), self.chunk * depth * self.lanes
        panel = _even_part(chunks, max(PANEL_BYTES // (4 * sums), 1), 1)
        slots = self.planes * self.pitch
        tables = (slots + self.pitch + (slots + 1) * RUN_WORDS) * self.lanes
        packed = slots * self.block * self.lanes
        return {
            "scratch": _ceil(tables + packed + panel * sums, 1024) * 1024,
            "block": self.block,
            "planes": self.planes,
            "pitch": self.pitch,
            "halo": self.halo,
            "panel": panel,
            "tiles": _ceil(vectors, depth),
            "depth": depth,
            "vectors": vectors,
            "sites": sites,
            "line_sites": line_sites,
            "tile_step": tile_step,
            "vector_step": vector_step,
            "bands": bands,
            "band_height": band_height,
        }

    def _cost(self, shape: Sequence[int], depth: int, nonzeros: int, workers: int) -> float:
        """Estimate the cycles of the busiest worker, in bands of `depth` lines."""
        images, height, width = shape
        tiles = _ceil(images * _ceil(height, depth) * width, self.lanes)
        chunks = _ceil(self.outputs, self.chunk)
        share = _ceil(tiles * chunks, workers) / chunks
        packing = 2 * self.channels * self.planes * (depth + self.halo)
        arithmetic = nonzeros * (depth + 1.5) / 2 + 4 * self.outputs * depth
        return share * arithmetic + math.ceil(share) * packing


def chunk_size(outputs: int, bundle: int) -> int:
    """Cut the rows into a power of two of chunks, which threads can share evenly."""
    chunks = 1 << (_ceil(outputs, CHUNK) - 1).bit_length()
    return _ceil(outputs, chunks * bundle) * bundle


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _even_part(count: int, most: int, multiple: int) -> int:
    """Return a size, in whole `multiple`s, that cuts `count` evenly into parts of about `most`."""
    return _ceil(_ceil(count, _ceil(count, most)), multiple) * multiple
