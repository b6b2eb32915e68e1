"""Runs the kernels for one pattern, and remembers what it worked out for each shape of input."""

import ctypes
import struct
import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wolfling.jit import threads
from wolfling.kernels.sparse.caches import host_caches
from wolfling.kernels.sparse.job import QUAD, Arrays, Images, RowJob, TileJob, Work, to_bytes
from wolfling.kernels.sparse.pattern import Pattern
from wolfling.kernels.sparse.schedule import Schedule, make_schedule
from wolfling.kernels.sparse.tiling import Tiling, chunk_size, in_pages, workers_for
from wolfling.kernels.sparse.window import Window, transpose

MAX_ENTRIES = 2**31 - 1
"""The tiled kernels hold indices in 32 bits."""

_MAX_ROW = 2**16 - 1  # The kernel for one row holds columns in 16 bits.
_REMEMBERED_SHAPES = 512
_pack_four, _pack_five = struct.Struct("4Q").pack, struct.Struct("5Q").pack


class Launch(NamedTuple):
    """A kernel with its job, the floats of working memory that it needs, and its output's form."""

    kernel: Callable[[bytes], None]
    job: bytes
    scratch: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Product:
    """A matrix with a valid pattern, as a linear layer or as a convolution.

    The values and the bias come with each call, and are read where they are. They must have passed
    `check`. Every tensor must be an ordinary one of float32 on the CPU, and none may be empty.
    """

    def __init__(self, pattern: Pattern, window: Window) -> None:
        self.pattern, self.window = pattern, window
        self.channels, self.outputs = pattern.width // window.taps, pattern.height
        self._no_bias = torch.zeros(self.outputs, dtype=torch.float32, device="cpu")
        sizes = self.channels, self.outputs, pattern.nonzeros
        self._tiling = Tiling(window, *sizes, _host().lanes, host_caches())
        self._launches: dict[tuple[Any, ...], Launch] = {}
        self._in_use: list[Schedule] = []  # Jobs point to them, and racing threads may make two.

    def check(self, values: Tensor, bias: Tensor | None) -> None:
        """Raise `ValueError` unless the kernels can read these."""
        for name, tensor, size in (
            ("values", values, self.pattern.nonzeros),
            ("bias", bias, self.outputs),
        ):
            if tensor is not None and (tensor.shape != (size,) or not tensor.is_contiguous()):
                raise ValueError(
                    f"This layer's {name} must be a vector of {size} numbers, not of shape "
                    f"{tuple(tensor.shape)}. To change the pattern, convert a dense layer."
                )

    def linear(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        key = (x.shape, x.stride(), threads.count())
        if (launch := self._launches.get(key)) is None:
            self._check_channels(x, x.shape[-1:])
            if x.dim() > 4:
                y = self.linear(x.flatten(0, -2), values, bias)
                return y.resize_(*x.shape[:-1], self.outputs)  # A view could not be edited later.
            y = torch.empty(*x.shape[:-1], self.outputs, device="meta")
            if self._is_one_row(x):
                launch = self._remember(key, "row", self._row_job(), y)
            else:
                launch = self._remember(key, "tiles", self._job(as_images(x), as_images(y)), y)
        return self._run(launch, x, values, bias)

    def convolve(
        self,
        x: Tensor,
        values: Tensor,
        bias: Tensor | None,
        channels_last: bool,
        size: tuple[int, int] | None = None,
    ) -> Tensor:
        """Convolve a batch of images. By default the window decides the output's `size`."""
        key = (x.shape, x.stride(), threads.count(), channels_last, size)
        if (launch := self._launches.get(key)) is None:
            self._check_channels(x, x.shape[1:2] if x.dim() == 4 else ())
            shape = (len(x), self.outputs, *(size or self.window.output_size(x.shape[2:])))
            y = empty_images(shape, channels_last, "meta")
            launch = self._remember(key, "tiles", self._job(x, y), y)
        return self._run(launch, x, values, bias)

    def input_gradient(
        self, dy: Tensor, values: Tensor, size: tuple[int, int], channels_last: bool
    ) -> Tensor:
        """Return the gradient of images of that `size`, given the output's."""
        (transposed, order), (down, across) = self._transposed, self.window.stride
        grid_size = -(-size[0] // down), -(-size[1] // across)
        grids = transposed.convolve(
            dy, values.index_select(0, order), None, channels_last, grid_size
        )
        if down == across == 1:
            return grids
        dx = empty_images((len(dy), self.channels, *size), channels_last, "cpu")
        for number, grid in enumerate(grids.split(self.channels, 1)):
            part = dx[:, :, number // across :: down, number % across :: across]
            part.copy_(grid[:, :, : part.shape[2], : part.shape[3]])
        return dx

    def values_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        """Return the gradient of the values, given the images `x` and the output's gradient."""
        key = (x.shape, x.stride(), threads.count(), dy.shape, dy.stride(), "gradient")
        if (launch := self._launches.get(key)) is None:
            self._check_channels(x, x.shape[1:2] if x.dim() == 4 else ())
            if dy.shape != (len(x), self.outputs, *self.window.output_size(x.shape[2:])):
                raise ValueError(f"A gradient of shape {tuple(dy.shape)} does not fit the output.")
            job = self._tiling.gradient_job(self._job(x, dy), len(self._schedule.offsets))
            totals = torch.empty(job.forward.work.workers, job.slots, device="meta")
            launch = self._remember(key, "gradient", job, totals)
        totals = x.new_zeros(launch.shape)
        scratch = _scratch.at_least(launch.scratch)
        addresses = _pack_four(x.data_ptr(), dy.data_ptr(), totals.data_ptr(), scratch)
        launch.kernel(addresses + launch.job)
        return (totals[0] if len(totals) == 1 else totals.sum(0)).index_select(0, self._slots)

    def _run(self, launch: Launch, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        kernel, job, floats, shape, strides = launch
        bias = self._no_bias if bias is None else bias
        y, memory = x.new_empty_strided(shape, strides), _scratch.at_least(floats)
        addresses = x.data_ptr(), values.data_ptr(), bias.data_ptr(), y.data_ptr(), memory
        kernel(_pack_five(*addresses) + job)
        return y

    def _check_channels(self, x: Tensor, channels: tuple[int, ...]) -> None:
        if channels != (self.channels,):
            raise ValueError(
                f"This layer takes {self.channels} features or channels, which an input of shape "
                f"{tuple(x.shape)} does not have."
            )

    def _remember(self, key: tuple[Any, ...], kernel: str, job: Any, y: Tensor) -> Launch:
        if len(self._launches) >= _REMEMBERED_SHAPES:
            self._launches.clear()
        work = job.forward.work if kernel == "gradient" else job.work
        scratch = work.workers * work.scratch
        launch = Launch(_kernel(kernel), to_bytes(job), scratch, tuple(y.shape), y.stride())
        self._launches[key] = launch
        return launch

    # Tiles

    def _job(self, x: Tensor, y: Tensor) -> TileJob[int]:
        arrays = _addresses(self._schedule)
        return self._tiling.job(arrays, _describe(x), _describe(y), threads.count())

    @cached_property
    def _schedule(self) -> Schedule:
        schedule, _ = make_schedule(self.pattern, self._tiling.offsets(), self._tiling.chunk)
        self._in_use.append(schedule)
        return schedule

    @cached_property
    def _slots(self) -> Tensor:
        """The slot of each nonzero. Only training needs them, so they are worked out again."""
        _, slots = make_schedule(self.pattern, self._tiling.offsets(), self._tiling.chunk)
        return torch.from_numpy(slots.astype(np.int32))

    @cached_property
    def _transposed(self) -> tuple["Product", Tensor]:
        pattern, order = transpose(self.pattern, self.window)
        return Product(pattern, self.window.transposed()), torch.from_numpy(order)

    # One row

    def _is_one_row(self, x: Tensor) -> bool:
        if x.numel() != self.channels or x.stride(-1) != 1 or self.channels > _MAX_ROW:
            return False
        return np.diff(self.pattern.row_starts).max() + QUAD <= self.pattern.nonzeros

    def _row_job(self) -> RowJob[int]:
        chunk, chunks = chunk_size(self.outputs), len(self._row_schedule.spans)
        workers = min(workers_for(self.pattern.nonzeros, threads.count()), chunks)
        work = Work(chunk, chunks, 1, workers, scratch=in_pages(self.channels + 1))
        return RowJob(_addresses(self._row_schedule), work, self.channels, self.outputs)

    @cached_property
    def _row_schedule(self) -> Schedule:
        offsets = np.arange(1, self.channels + 1).astype(np.uint16)
        schedule, _ = make_schedule(self.pattern, offsets, chunk_size(self.outputs), QUAD)
        self._in_use.append(schedule)
        return schedule


def as_images(rows: Tensor) -> Tensor:
    """View up to three leading dimensions as those of images, and the last as their channels."""
    return rows[(None,) * (4 - rows.dim())].permute(0, 3, 1, 2)


def empty_images(shape: tuple[int, ...], channels_last: bool, device: Any) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=torch.float32, device=device, memory_format=layout)


def _describe(x: Tensor) -> Images[int]:
    extent = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    if max(extent, x.numel()) > MAX_ENTRIES:
        raise ValueError(
            f"A sparse layer's input and output hold at most {MAX_ENTRIES:,} numbers each. "
            "Split the batch."
        )
    return Images(*x.shape, *x.stride())


def _addresses(schedule: Schedule) -> Arrays[int]:
    return Arrays._make(array.ctypes.data for array in schedule)


class _WorkingMemory(threading.local):
    """What all layers share in one calling thread. torch aligns it to 64 bytes."""

    floats = address = 0

    def at_least(self, floats: int) -> int:
        if self.floats < floats:
            self.memory = torch.empty(floats, dtype=torch.float32, device="cpu")
            self.floats, self.address = floats, self.memory.data_ptr()
        return self.address


_scratch = _WorkingMemory()


# What follows needs llvmlite, and the layers must import without it.


def _host() -> Any:
    from wolfling.jit.target import host

    return host()


@cache
def _kernel(name: str) -> Callable[[bytes], None]:
    return _compiled(name == "gradient").function(f"run_{name}", ctypes.c_char_p)


@cache
def _compiled(is_gradient: bool) -> Any:
    from wolfling.jit.compiler import Compiled
    from wolfling.kernels.sparse.modules import write_gradient, write_products

    write = write_gradient if is_gradient else write_products
    return Compiled(write(_host().lanes, _host().registers))
