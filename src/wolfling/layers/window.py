"""The shape of a convolution's kernel. A linear layer is a convolution with one tap."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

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
    def of(cls, layer: nn.Conv1d | nn.Conv2d) -> "Window":
        """Describe a layer. A 1-D convolution is a 2-D one on images of one line."""
        size, stride, dilation = (
            (1, *sizes)[-2:] for sizes in (layer.kernel_size, layer.stride, layer.dilation)
        )
        if layer.padding == "same":
            totals = [step * (taps - 1) for step, taps in zip(dilation, size, strict=True)]
        else:
            given = (0,) if isinstance(layer.padding, str) else layer.padding
            totals = [2 * padding for padding in (0, *given)[-2:]]
        before, after = ([(total + odd) // 2 for total in totals] for odd in (0, 1))
        return cls.from_list([*size, *stride, *dilation, *before, *after])

    @classmethod
    def from_list(cls, numbers: list[int]) -> "Window":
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

    def check(self) -> None:
        if min(self.size + self.stride + self.dilation) < 1 or min(self.before + self.after) < 0:
            raise ValueError(f"{self} describes no convolution.")

    def empty_output(
        self, x: Tensor, outputs: int, channels_last: bool, device: torch.device | str
    ) -> Tensor:
        """Return a tensor with the shape and the strides of the output for images `x`."""
        height, width = (
            (extent + before + after - dilation * (size - 1) - 1) // stride + 1
            for extent, size, stride, dilation, before, after in zip(
                x.shape[2:], *self, strict=True
            )
        )
        if height < 1 or width < 1:
            raise ValueError(f"An input of shape {tuple(x.shape)} is smaller than the kernel.")
        layout = torch.channels_last if channels_last else torch.contiguous_format
        shape = (x.shape[0], outputs, height, width)
        return torch.empty(shape, dtype=x.dtype, device=device, memory_format=layout)
