"""Runs the kernels for one matrix, and remembers what it worked out for each shape of input."""

import threading
from collections.abc import Callable
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from wolfling import jit
from wolfling.jit import threads
from wolfling.layers.job import Job
from wolfling.layers.matrix import Matrix
from wolfling.layers.plans import MAX_ROW, Planner
from wolfling.layers.tiling import MAX_TAPS, Tiling
from wolfling.layers.window import Window

if TYPE_CHECKING:
    from wolfling.layers.kernels import Kernels

Kernel = Callable[[bytes, int, int, int], None]

_REMEMBERED_SHAPES = 512


class Call(NamedTuple):
    """All that a kernel needs besides its input: `scratch` floats, and an output to fill."""

    kernel: Kernel
    job: bytes
    scratch: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Product:
    """A sparse matrix, as a linear layer or as a convolution over `channels` inputs.

    Where kernels cannot be compiled, it computes the same with dense torch operations.
    """

    def __init__(self, matrix: Matrix, channels: int, window: Window) -> None:
        window.check()
        if channels < 1 or not matrix.bias.numel() or window.taps > MAX_TAPS:
            raise ValueError(f"A sparse layer needs inputs, outputs and at most {MAX_TAPS} taps.")
        self.matrix, self.channels, self.window = matrix, channels, window
        self.outputs = matrix.bias.numel()
        matrix.check(self.outputs, channels * window.taps)
        if jit.available():
            self._planner = Planner(
                matrix, Tiling(window, channels, self.outputs, _kernels().lanes)
            )
        self._calls: dict[tuple[Any, ...], Call] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Addresses cannot be copied or saved, so a layer makes a new one.

    def linear(self, x: Tensor) -> Tensor:
        key = (x.shape, x.stride(), x.dtype, x.is_cpu, threads.count())
        if (call := self._calls.get(key)) is None:
            self._check(x, x.shape[-1:])
            if not x.numel():
                return x.new_empty(*x.shape[:-1], self.outputs)
            if not jit.available():
                return torch.nn.functional.linear(x, self._dense, self.matrix.bias)
            if x.dim() > 4:
                return self.linear(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
            y = torch.empty(*x.shape[:-1], self.outputs, device="meta")
            if x.numel() == self.channels <= MAX_ROW and x.stride(-1) == 1:
                call = self._remember(key, _kernels().row, self._planner.row(threads.count()), y)
            else:
                job = self._planner.tiles(_as_images(x), _as_images(y), threads.count())
                call = self._remember(key, _kernels().tiles, job, y)
        return _run(call, x)

    def convolve(self, x: Tensor, channels_last: bool) -> Tensor:
        """Convolve a batch of images."""
        key = (x.shape, x.stride(), x.dtype, x.is_cpu, threads.count(), channels_last)
        if (call := self._calls.get(key)) is None:
            self._check(x, x.shape[1:2])
            y = self.window.empty_output(x, self.outputs, channels_last, "meta")
            if not (jit.available() and x.numel()):
                return torch.empty_like(y, device="cpu").copy_(self._convolve_densely(x))
            call = self._remember(
                key, _kernels().tiles, self._planner.tiles(x, y, threads.count()), y
            )
        return _run(call, x)

    def _check(self, x: Tensor, channels: tuple[int, ...]) -> None:
        if x.dtype != torch.float32 or not x.is_cpu:
            raise TypeError(
                f"Sparse layers take float32 on the CPU, not {x.dtype} on {x.device}. Convert the "
                "input, and keep autocast off."
            )
        if channels != (self.channels,):
            raise ValueError(
                f"This layer takes {self.channels} features or channels, which an input of shape "
                f"{tuple(x.shape)} does not have."
            )

    def _remember(self, key: tuple[Any, ...], kernel: Kernel, job: Job, y: Tensor) -> Call:
        if len(self._calls) >= _REMEMBERED_SHAPES:
            self._calls.clear()
        scratch = job.workers * job.scratch
        call = self._calls[key] = Call(kernel, job.pack(), scratch, (*y.shape,), y.stride())
        return call

    @cached_property
    def _dense(self) -> Tensor:
        return self.matrix.to_dense(self.channels * self.window.taps)

    def _convolve_densely(self, x: Tensor) -> Tensor:
        window = self.window
        weight = self._dense.view(self.outputs, self.channels, *window.size)
        padded = torch.nn.functional.pad(x, window.padding)
        return torch.conv2d(padded, weight, self.matrix.bias, window.stride, 0, window.dilation)


class _Scratch(threading.local):
    """Each calling thread's working memory, which all layers share. torch aligns it to 64 bytes."""

    size = address = 0

    def grow(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.float32, device="cpu")
        self.size, self.address = size, self.memory.data_ptr()


_scratch = _Scratch()


def _run(call: Call, x: Tensor) -> Tensor:
    kernel, job, scratch, shape, strides = call
    if _scratch.size < scratch:
        _scratch.grow(scratch)
    y = x.new_empty_strided(shape, strides)
    kernel(job, x.data_ptr(), y.data_ptr(), _scratch.address)
    return y


def _as_images(rows: Tensor) -> Tensor:
    """View up to three leading dimensions as those of images, and the last as their channels."""
    return rows[(None,) * (4 - rows.dim())].permute(0, 3, 1, 2)


@cache
def _kernels() -> "Kernels":
    from wolfling.layers.kernels import Kernels  # It needs llvmlite.

    return Kernels()
