"""Works out the `Job` for one matrix and one shape of input."""

import math
from functools import cached_property

import numpy as np
from torch import Tensor

from wolfling.layers.job import BUNDLE, ROW_BUNDLE, Job
from wolfling.layers.matrix import Matrix
from wolfling.layers.schedule import Schedule, make_schedule
from wolfling.layers.tiling import Tiling, chunk_size

MAX_ENTRIES = 2**31 - 1
"""The tiled kernel holds positions in 32 bits."""

MAX_ROW = 2**16 - 1
"""The kernel for one row holds columns in 16 bits."""

_WORK_PER_THREAD = 12_000  # About as many cycles, which pay for waking a thread.


class Planner:
    """Holds the schedules that its jobs point to. Each is made when it is first needed."""

    def __init__(self, matrix: Matrix, tiling: Tiling) -> None:
        self.matrix, self.tiling = matrix, tiling
        self._in_use: dict[int, Schedule] = {}  # Racing threads may each have made one.

    def row(self, threads: int) -> Job:
        """Plan a linear layer on one contiguous row of at most `MAX_ROW` inputs."""
        workers = _workers(len(self.matrix.values), threads)
        job = self._job(self._row_schedule, chunk_size(self.tiling.outputs, ROW_BUNDLE))
        return job._replace(workers=min(workers, job.chunks))

    def tiles(self, x: Tensor, y: Tensor, threads: int) -> Job:
        """Plan from images `x` to images `y`. Only their shapes and strides are read."""
        extent = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        if max(extent, y.numel()) > MAX_ENTRIES:
            raise ValueError(
                f"A sparse layer's input and output hold at most {MAX_ENTRIES:,} numbers each. "
                "Split the batch."
            )
        tiling, window, nonzeros = self.tiling, self.tiling.window, len(self.matrix.values)
        positions = (len(y), *y.shape[2:])
        vectors = math.ceil(math.prod(positions) / tiling.lanes)
        workers = _workers((nonzeros + 4 * (tiling.channels + tiling.outputs)) * vectors, threads)
        job = self._job(self._tile_schedule, tiling.chunk)
        geometry = (
            *(window.size[1], *window.stride, *window.dilation, *window.before),
            *(*x.shape[2:], *y.shape[2:], *x.stride(), *y.stride()),
        )
        job = Job(*job[: -len(geometry)], *geometry)
        job = job._replace(**tiling.fields(positions, nonzeros, workers))
        return job._replace(workers=min(workers, job.tiles * job.chunks))

    def _job(self, schedule: Schedule, chunk: int) -> Job:
        self._in_use[id(schedule)] = schedule
        starts, bundles, offsets, values, bias = (array.ctypes.data for array in schedule)
        sizes = self.tiling.channels, self.tiling.outputs, chunk, len(schedule.bias) // chunk
        return Job(starts, bundles, offsets, values, bias, *sizes)

    @cached_property
    def _row_schedule(self) -> Schedule:
        width, chunk = self.tiling.channels, chunk_size(self.tiling.outputs, ROW_BUNDLE)
        return make_schedule(self.matrix, width, np.arange(width), chunk, ROW_BUNDLE)

    @cached_property
    def _tile_schedule(self) -> Schedule:
        width = self.tiling.channels * self.tiling.window.taps
        return make_schedule(self.matrix, width, self.tiling.offsets(), self.tiling.chunk, BUNDLE)


def _workers(work: int, threads: int) -> int:
    return max(1, min(threads, work // _WORK_PER_THREAD))
