"""Networks that train in seconds or minutes on a CPU."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def mlp(*widths: int) -> nn.Sequential:
    """Flatten the input, then apply dense layers of these widths with ReLU between them."""
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def lenet5(hidden: Sequence[int] = (120, 84)) -> nn.Sequential:
    """LeNet-5 for 28×28 images: 44,426 weights with the default hidden dense layers."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *mlp(16 * 4 * 4, *hidden, 10),
    )


def small_cnn(widths: Sequence[int] = (24, 64, 128)) -> nn.Sequential:
    """Convolutions with BatchNorm and pooling, then one dense layer, for 32×32 colour images."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise((3, *widths)):
        convolution = nn.Conv2d(fan_in, fan_out, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(fan_out), nn.MaxPool2d(2), nn.ReLU()]
    side = 32 // 2 ** len(widths)
    return nn.Sequential(*layers, *mlp(widths[-1] * side**2, 10))
