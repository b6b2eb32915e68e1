"""What the kernels compute, in torch's dense operations, for where the kernels cannot serve."""

import math

import torch
from torch import Tensor
from torch.nn import functional, grad

from wolfling.kernels.sparse.window import Window
from wolfling.layers.matrix import SparseMatrix


class DenseProduct:
    """Has the methods of a `Product`. They can be differentiated, and they take empty inputs."""

    def __init__(self, matrix: SparseMatrix, channels: int, window: Window) -> None:
        pattern = matrix.checked_pattern(channels * window.taps)
        most = math.gcd(channels, pattern.height)
        divisors = (count for count in range(most, 0, -1) if most % count == 0)
        self.groups = next(count for count in divisors if pattern.has_groups(count))
        self.matrix, self.channels, self.window = matrix, channels, window
        self.shape = pattern.height, channels // self.groups, *window.size
        self.settings = window.stride, 0, window.dilation, self.groups

    def linear(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.matrix._replace(values=values).to_dense(self.channels)
        return functional.linear(x, weight, bias)

    def convolve(
        self, x: Tensor, values: Tensor, bias: Tensor | None, channels_last: bool
    ) -> Tensor:
        padded = functional.pad(x, self.window.padding)
        y = torch.conv2d(padded, self._weight(values), bias, *self.settings)
        return _in_layout(y, channels_last)

    def input_gradient(
        self, dy: Tensor, values: Tensor, size: tuple[int, int], channels_last: bool
    ) -> Tensor:
        left, right, top, bottom = self.window.padding
        shape = len(dy), self.channels, top + size[0] + bottom, left + size[1] + right
        padded = grad.conv2d_input(shape, self._weight(values), dy, *self.settings)
        return _in_layout(padded.narrow(2, top, size[0]).narrow(3, left, size[1]), channels_last)

    def values_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        padded = functional.pad(x, self.window.padding)
        dense = grad.conv2d_weight(padded, self.shape, dy, *self.settings)
        return dense.reshape(-1)[self.matrix.indices(math.prod(self.shape[1:]))]

    def _weight(self, values: Tensor) -> Tensor:
        rows = self.matrix._replace(values=values).to_dense(math.prod(self.shape[1:]))
        return rows.view(self.shape)


def _in_layout(images: Tensor, channels_last: bool) -> Tensor:
    if channels_last:
        return images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return images.contiguous()
