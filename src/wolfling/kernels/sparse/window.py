"""The shape of a convolution's kernel. A linear layer is a convolution with one tap."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from wolfling.kernels.sparse.pattern import Pattern

MAX_TAPS = 1024
"""A schedule's offsets have 16 bits, and must reach every tap of one channel."""

Pair = tuple[int, int]


class Window(NamedTuple):
    """Each pair is the height's number, then the width's.

    Attributes:
        before: The zeros that pad the top and the left of the input.
        after: The zeros that pad its bottom and its right.
    """

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)

    @classmethod
    def from_list(cls, numbers: Sequence[int]) -> "Window":
        return cls(*zip(numbers[::2], numbers[1::2], strict=True))

    def as_list(self) -> list[int]:
        return [number for pair in self for number in pair]

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def padding(self) -> tuple[int, int, int, int]:
        """The padding in the order of `torch.nn.functional.pad`."""
        return self.before[1], self.after[1], self.before[0], self.after[0]

    @property
    @lru_cache(1024)  # noqa: B019
    def is_supported(self) -> bool:
        """Whether this is a convolution that the kernels can run, forwards and backwards."""
        if min(self.size + self.stride + self.dilation) < 1 or min(self.before + self.after) < 0:
            return False
        return self.taps <= MAX_TAPS and self.transposed().taps <= MAX_TAPS

    def output_size(self, input_size: Sequence[int]) -> Pair:
        height, width = (
            (extent + before + after - dilation * (size - 1) - 1) // stride + 1
            for extent, size, stride, dilation, before, after in zip(input_size, *self, strict=True)
        )
        if height < 1 or width < 1:
            raise ValueError(f"An image of size {tuple(input_size)} is smaller than the kernel.")
        return height, width

    def transposed(self) -> "Window":
        """Return the window that takes the output's gradient to the input's. See `transpose`."""
        down, across = _reverse(self, 0), _reverse(self, 1)
        return Window(
            size=(down.size, across.size),
            dilation=(down.dilation, across.dilation),
            before=(down.before, across.before),
        )


def transpose(pattern: Pattern, window: Window) -> tuple[Pattern, np.ndarray]:
    """Return the matrix that goes with `window.transposed()`, and the source of each of its values.

    A stride of 2 × 2 divides the input's positions into four *grids*, each of which meets other
    taps. The matrix has a row for each grid and input channel, so the input's gradient is one
    convolution with no stride, whose results are then interleaved.
    """
    down, across = _reverse(window, 0), _reverse(window, 1)
    channels, taps = pattern.width // window.taps, down.size * across.size
    grid_of_tap = np.add.outer(np.multiply(down.grids, window.stride[1]), across.grids).ravel()
    new_tap = np.add.outer(np.multiply(down.taps, across.size), across.taps).ravel()

    channel, tap = np.divmod(pattern.columns.astype(np.int32), window.taps)
    rows = grid_of_tap[tap] * channels + channel
    columns = pattern.rows() * taps + new_tap[tap]
    height, width = math.prod(window.stride) * channels, pattern.height * taps
    order = np.argsort(rows * width + columns)
    return Pattern.from_entries(rows[order], columns[order], height, width), order.astype(np.int32)


class _Reversed(NamedTuple):
    """One axis of a transposed window, and the grid and the new number of each of the old taps."""

    size: int
    dilation: int
    before: int
    grids: list[int]
    taps: list[int]


def _reverse(window: Window, axis: int) -> _Reversed:
    """At the output `o`, a tap reads the input `(o + shift)·stride + grid`."""
    size, stride, dilation, before, _ = (pair[axis] for pair in window)
    shifts = [(tap * dilation - before) // stride for tap in range(size)]
    grids = [(tap * dilation - before) % stride for tap in range(size)]
    step = math.gcd(*(shifts[-1] - shift for shift in shifts)) or 1
    taps = [(shifts[-1] - shift) // step for shift in shifts]
    return _Reversed(taps[0] + 1, step, shifts[-1], grids, taps)
