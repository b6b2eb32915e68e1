"""The sparse form of a convolution, and pooling that keeps up with it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from wolfling._compat import layers as compat
from wolfling.kernels.sparse.product import Product
from wolfling.kernels.sparse.window import Window
from wolfling.layers import operators
from wolfling.layers.base import SparseProduct


class SparseConv(SparseProduct):
    """Stands for `nn.Conv1d` or `nn.Conv2d`. Its output has the memory format that theirs has.

    Attributes:
        channels_last: Whether the dense weight had that format.
    """

    bias: nn.Parameter | None
    stride: Any
    padding: Any
    dilation: Any
    padding_mode: str
    channels_last: bool

    def forward(self, input: Tensor) -> Tensor:
        dims = len(self.weight_shape) - 2
        if input.dim() == dims + 1:
            return self.forward(input[None])[0]
        if input.dim() != dims + 2:
            raise ValueError(
                f"A {dims}-D convolution takes {dims + 1} or {dims + 2} dimensions, not an input "
                f"of shape {tuple(input.shape)}."
            )
        if self.padding_mode != "zeros":
            input = functional.pad(input, compat.edge_padding(self), self.padding_mode)
        if dims == 1:
            return self._multiply(input.unsqueeze(2), False).squeeze(2)
        return self._multiply(input, self.channels_last or is_channels_last(input))

    def _window(self) -> Window:
        return window_of(self, self.weight_shape)

    def _settings(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.padding_mode

    _with_kernels = staticmethod(Product.convolve)  # type: ignore[assignment]

    def _operator(self, x: Tensor, *arguments: Any) -> Tensor:
        return operators.sparse_conv2d(x, *arguments)

    def _operator_arguments(self, *options: Any) -> tuple[Any, ...]:
        return self._channels, self._window().as_list(), *options

    def _with_dense_weight(self, x: Tensor) -> Tensor:
        padding = self.padding if self.padding_mode == "zeros" else 0
        arguments = self.dense_weight(), self.bias, self.stride, padding, self.dilation, self.groups
        if len(self.weight_shape) == 3:
            return functional.conv1d(x.squeeze(2), *arguments).unsqueeze(2)
        return functional.conv2d(x, *arguments)

    def dense_weight(self) -> Tensor:
        weight = super().dense_weight()
        return weight.to(memory_format=torch.channels_last) if self.channels_last else weight


def window_of(layer: Any, weight_shape: tuple[int, ...]) -> Window:
    """Describe a convolution, after any padding that is not zeros.

    A 1-D convolution is a 2-D one on images of one line.
    """
    dims = len(weight_shape) - 2

    def pair(setting: Any, neutral: int) -> list[int]:
        numbers = list(setting) if isinstance(setting, tuple | list) else [setting]
        return [neutral, *(int(number) for number in numbers * (dims // len(numbers)))][-2:]

    size = pair(weight_shape[2:], 1)
    stride, dilation = pair(layer.stride, 1), pair(layer.dilation, 1)
    if layer.padding_mode != "zeros" or layer.padding == "valid":
        totals = [0, 0]
    elif layer.padding == "same":
        totals = [step * (taps - 1) for step, taps in zip(dilation, size, strict=True)]
    else:
        totals = [2 * padding for padding in pair(layer.padding, 0)]
    before, after = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    return Window.from_list([*size, *stride, *dilation, *before, *after])


class ChannelsLastMaxPool(nn.MaxPool2d):
    """Pools in the layout that torch vectorises. Otherwise pooling can outlast the convolutions."""

    def forward(self, input: Tensor) -> Any:
        is_special = self.return_indices or compat.is_transforming()
        if is_special or input.dim() != 4 or is_channels_last(input):
            return super().forward(input)
        return super().forward(input.contiguous(memory_format=torch.channels_last)).contiguous()


def is_channels_last(x: Tensor) -> bool:
    """Guess the format as torch does: the strides must rise from channels to width, height, batch.

    Where they could also be those of the default format, that one wins.
    """
    if x.dim() != 4 or x.layout != torch.strided:
        return False
    strides = x.stride()
    if not 0 < strides[1] <= strides[3]:
        return False
    least = 0
    for dim in (1, 3, 2, 0):
        if x.shape[dim] == 0 or strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * x.shape[dim]
    return True
