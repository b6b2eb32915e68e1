"""How a convolution is cut up for the vector registers and the caches.

A *tile* is up to eight vectors of output positions, which stay in registers while one row's
nonzeros pass by. The inputs that a tile needs are first *packed* into aligned vectors, a slab of
channels at a time, so the arithmetic is the same for every stride, padding and memory layout.

Where the kernel's rows overlap, a tile's vectors are successive lines of a *band* of the image.
They then share their inputs: a 3 × 3 kernel packs three *planes*, one for each of its columns,
with a *halo* of two more lines, in place of nine. Otherwise each tap has a plane of its own, and a
tile is simply the next positions. A *site* is the position of a lane in its tile's first vector.

A *panel* is some chunks of rows that share one packing. Their sums stay in the second-level cache.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wolfling.kernels.sparse.caches import Caches
from wolfling.kernels.sparse.job import (
    MAX_DEPTH,
    OFFSET_UNIT,
    QUAD,
    RUN_WORDS,
    Arrays,
    Axis,
    Cut,
    GradientJob,
    Images,
    Packing,
    TileJob,
    Work,
)
from wolfling.kernels.sparse.schedule import BUNDLE
from wolfling.kernels.sparse.window import Window

CHUNK = 256
"""The most rows in a chunk."""

FLAT_DEPTH = 4
"""The most vectors in a tile without bands. More would leave too few channels in a slab."""

_SLAB_SHARE = 7 / 8  # Of the first-level cache.
_PANEL_SHARE = 1 / 2  # Of the second.
_WORK_PER_THREAD = 12_000  # About as many cycles, which pay for waking a thread.


@dataclass(frozen=True)
class Tiling:
    """The choices that a layer makes once, as its schedule depends on them."""

    window: Window
    channels: int
    outputs: int
    nonzeros: int
    lanes: int
    caches: Caches

    @cached_property
    def is_banded(self) -> bool:
        """Whether successive lines share at least a third of their inputs."""
        return self.window.dilation[0] == 1 and 2 * self.window.size[0] >= 3 * self.window.stride[0]

    @cached_property
    def packing(self) -> Packing[int]:
        (height, width), stride = self.window.size, self.window.stride[0]
        if self.is_banded:
            planes, halo = stride * width, (height - 1) // stride
            pitch = MAX_DEPTH + halo
        else:
            planes, halo, pitch = height * width, 0, FLAT_DEPTH
        vector_bytes = 4 * self.lanes
        if (MAX_DEPTH + QUAD * planes * pitch) * vector_bytes > 2**16 * OFFSET_UNIT:
            channels = 1
        else:
            fitting = int(_SLAB_SHARE * self.caches.first) // (planes * pitch * vector_bytes)
            channels = _even_part(self.channels, max(fitting, QUAD), QUAD)
        return Packing(channels, planes, pitch, halo, skips_repeats=False)

    @cached_property
    def chunk(self) -> int:
        return chunk_size(self.outputs)

    @cached_property
    def chunks(self) -> int:
        return _ceil(self.outputs, self.chunk)

    def offsets(self) -> np.ndarray:
        """Return where each column of a slab finds its first vector, after a tile of zeros."""
        (height, width), packing = self.window.size, self.packing
        channel, y, x = np.indices((packing.channels, height, width)).reshape(3, -1)
        line, y = np.divmod(y, self.window.stride[0] if self.is_banded else height)
        vector = MAX_DEPTH + (channel * packing.planes + y * width + x) * packing.pitch + line
        return (vector * (4 * self.lanes // OFFSET_UNIT)).astype(np.uint16)

    def job(
        self, arrays: Arrays[int], x: Images[int], y: Images[int], threads: int
    ) -> TileJob[int]:
        """Plan the product from the images `x` to the images `y`."""
        vectors = _ceil(y.batch * y.height * y.width, self.lanes)
        cycles = (self.nonzeros + 4 * (self.channels + self.outputs)) * vectors
        workers = workers_for(cycles, threads)
        cuts = self._in_bands(y) if self.is_banded else self._in_order(y, workers)
        cut = min(cuts, key=lambda cut: self._cycles(cut, workers))

        sums = self.chunk * _ceil(cut.vectors, cut.tiles) * self.lanes
        panel = _even_part(
            self.chunks, max(int(_PANEL_SHARE * self.caches.second) // (4 * sums), 1), 1
        )
        scratch = self._floats_to_pack(self.packing) + panel * sums
        workers = min(workers, cut.tiles * self.chunks)
        work = Work(self.chunk, self.chunks, panel, workers, in_pages(scratch))
        down, across = (Axis[int](*settings) for settings in zip(*self.window[:4], strict=True))
        return TileJob(arrays, work, self.packing, cut, down, across, x, y)

    def gradient_job(self, forward: TileJob[int], slots: int) -> GradientJob[int]:
        """Plan the values' gradient. The output's gradient is packed where the sums would be."""
        work, cut, one_tap = forward.work, forward.cut, Axis(1, 1, 1, 0)
        depth = _ceil(cut.vectors, cut.tiles)
        packing = Packing(work.panel * work.chunk, 1, depth, 0, skips_repeats=True)
        scratch = self._floats_to_pack(self.packing) + self._floats_to_pack(packing)
        forward = forward._replace(work=work._replace(scratch=in_pages(scratch)))
        backward = forward._replace(
            packing=packing, down=one_tap, across=one_tap, input=forward.output
        )
        return GradientJob(forward, backward, slots)

    def _floats_to_pack(self, packing: Packing[int]) -> int:
        """Return the size of a `Scratch`."""
        slots = packing.planes * packing.pitch
        tables = slots + packing.pitch + (slots + 1) * RUN_WORDS
        return (tables + MAX_DEPTH + packing.channels * slots) * self.lanes

    def _in_bands(self, y: Images[int]) -> Iterator[Cut[int]]:
        for depth in range(1, min(MAX_DEPTH, y.height) + 1):
            bands = _ceil(y.height, depth)
            lines = y.batch * bands
            tiles = _ceil(lines * y.width, self.lanes)
            # Lines start vectors of their own if that takes no more of them, as it packs faster.
            line_sites = tiles // lines * self.lanes if tiles % lines == 0 else y.width
            yield Cut(tiles, tiles * depth, lines * line_sites, line_sites, True, bands, depth)

    def _in_order(self, y: Images[int], workers: int) -> Iterator[Cut[int]]:
        sites = y.batch * y.height * y.width
        vectors = _ceil(sites, self.lanes)
        fewest = _ceil(vectors, FLAT_DEPTH)
        for tiles in range(fewest, min(fewest + workers - 1, vectors) + 1):
            yield Cut(tiles, vectors, sites, y.width, False, y.height, 1)

    def _cycles(self, cut: Cut[int], workers: int) -> float:
        """Estimate the busiest worker's time. The arithmetic is bound by two loads a cycle."""
        depth = cut.vectors / cut.tiles
        tiles = _ceil(cut.tiles * self.chunks, workers) / self.chunks
        arithmetic = self.nonzeros * (depth + 1.5) / 2 + 4 * self.outputs * depth
        packing = 3 * self.channels * self.packing.planes * (depth + self.packing.halo)
        return tiles * arithmetic + math.ceil(tiles) * packing


def chunk_size(outputs: int) -> int:
    """Cut the rows into a power of two of chunks, which threads can share evenly."""
    chunks = 1 << (_ceil(outputs, CHUNK) - 1).bit_length()
    return _ceil(outputs, chunks * BUNDLE) * BUNDLE


def workers_for(cycles: int, threads: int) -> int:
    return max(1, min(threads, cycles // _WORK_PER_THREAD))


def in_pages(floats: int) -> int:
    return _ceil(floats, 1024) * 1024


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _even_part(count: int, most: int, multiple: int) -> int:
    """Return a multiple of `multiple` that cuts `count` evenly into parts of about `most`."""
    return _ceil(_ceil(count, _ceil(count, most)), multiple) * multiple
