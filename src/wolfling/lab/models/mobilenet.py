"""A small network in the style of MobileNetV2 (Sandler et al. 2018)."""

from collections.abc import Sequence

from torch import Tensor, nn

BLOCKS = ((32, 2), (32, 1), (64, 2), (64, 1), (64, 1))


class InvertedResidual(nn.Module):
    """Expand the channels, filter each one, and project. The input is added if it fits."""

    def __init__(self, fan_in: int, fan_out: int, stride: int, expansion: int = 4) -> None:
        super().__init__()
        hidden = expansion * fan_in
        self.has_shortcut = stride == 1 and fan_in == fan_out
        self.layers = nn.Sequential(
            *(*_convolution(fan_in, hidden, 1), nn.ReLU6()),
            *(*_convolution(hidden, hidden, 3, stride, groups=hidden), nn.ReLU6()),
            *_convolution(hidden, fan_out, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.has_shortcut else self.layers(x)


def mobilenet(
    blocks: Sequence[tuple[int, int]] = BLOCKS, stem: int = 16, features: int = 256
) -> nn.Sequential:
    """A strided stem, inverted residuals and a pooled head, for grey images in ten classes.

    Args:
        blocks: The width and stride of each inverted residual.
        stem: The width of the first convolution.
        features: The width of the last convolution, which the head reads.
    """
    layers: list[nn.Module] = [*_convolution(1, stem, 3, stride=2), nn.ReLU6()]
    fan_in = stem
    for width, stride in blocks:
        layers.append(InvertedResidual(fan_in, width, stride))
        fan_in = width
    return nn.Sequential(
        *(*layers, *_convolution(fan_in, features, 1), nn.ReLU6()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 10)),
    )


def _convolution(
    fan_in: int, fan_out: int, side: int, stride: int = 1, groups: int = 1
) -> tuple[nn.Module, nn.Module]:
    return (
        nn.Conv2d(fan_in, fan_out, side, stride, side // 2, groups=groups, bias=False),
        nn.BatchNorm2d(fan_out),
    )
