"""DenseNet-BC (Huang et al. 2017) with the 3×3 stem used for 32×32 images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wolfling.lab.models.small import mlp


def densenet121(growth: int = 32, blocks: Sequence[int] = (6, 12, 24, 16)) -> nn.Sequential:
    """DenseNet-121 for CIFAR-10. A smaller `growth` or fewer `blocks` give a cheap relative."""
    channels = 2 * growth
    layers: list[nn.Module] = [nn.Conv2d(3, channels, 3, padding=1, bias=False)]
    for stage, count in enumerate(blocks):
        if stage > 0:
            layers += [_convolution(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        for _ in range(count):
            layers.append(_Dense(channels, growth))
            channels += growth
    head = [nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), *mlp(channels, 10)]
    return nn.Sequential(*layers, *head)


class _Dense(nn.Module):
    """A bottleneck whose `growth` new channels are joined to its input."""

    def __init__(self, fan_in: int, growth: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(fan_in, 4 * growth, 1), _convolution(4 * growth, growth, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.branch(x), x], dim=1)


def _convolution(fan_in: int, fan_out: int, size: int) -> nn.Module:
    convolution = nn.Conv2d(fan_in, fan_out, size, padding=size // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(fan_in), nn.ReLU(), convolution)
