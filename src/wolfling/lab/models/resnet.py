"""ResNet (He et al. 2016) with the 3×3 stem used for 32×32 images."""

from collections.abc import Sequence

from torch import Tensor, nn

from wolfling.lab.models.small import mlp


def resnet34(width: int = 64, blocks: Sequence[int] = (3, 4, 6, 3)) -> nn.Sequential:
    """ResNet-34 for CIFAR-10. A smaller `width` or fewer `blocks` give a cheap relative."""
    layers: list[nn.Module] = [_convolution(3, width, 3, 1), nn.ReLU()]
    channels = width
    for stage, count in enumerate(blocks):
        for index in range(count):
            stride = 2 if stage > 0 and index == 0 else 1
            layers.append(_Residual(channels, stride))
            channels *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *mlp(channels, 10))


class _Residual(nn.Module):
    """Two convolutions and a shortcut. A stride of 2 also doubles the channels."""

    def __init__(self, fan_in: int, stride: int) -> None:
        super().__init__()
        fan_out = fan_in * stride
        self.branch = nn.Sequential(
            _convolution(fan_in, fan_out, 3, stride),
            nn.ReLU(),
            _convolution(fan_out, fan_out, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(fan_in, fan_out, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def _convolution(fan_in: int, fan_out: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(fan_in, fan_out, size, stride, size // 2, bias=False), nn.BatchNorm2d(fan_out)
    )
