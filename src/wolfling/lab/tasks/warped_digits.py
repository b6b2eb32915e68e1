"""A task for a convolutional network that needs no download and trains in seconds."""

import torch
from torch import Tensor, nn

from wolfling.lab import schedules
from wolfling.lab.task import Batches, Task
from wolfling.lab.tasks.images import digits

SIDE = 16


def warped_digits() -> Task:
    """A small CNN on the bundled digits, each of them turned, scaled and shifted several ways."""
    plain, generator = digits(), torch.Generator().manual_seed(0)
    parts = []
    for part, copies in ((plain.train, 6), (plain.validation, 4), (plain.test, 4)):
        assert isinstance(part, Batches)
        images = _warp(part.inputs.view(-1, 1, 8, 8).repeat(copies, 1, 1, 1), generator)
        parts.append(Batches(images, part.targets.repeat(copies), 80, part.shuffle))
    train, validation, test = parts
    return Task(
        network,
        train,
        validation,
        test,
        epochs=2,
        schedule=schedules.warmup_linear,
        name="warped-digits",
        note="A small CNN on distorted UCI optical digits (Alpaydin and Kaynak, CC BY 4.0).",
    )


def network() -> nn.Module:
    """Five convolutions with BatchNorm, and a pooled head."""
    layers: list[nn.Module] = []
    for fan_in, fan_out, stride in ((1, 24, 2), (24, 32, 1), (32, 32, 1), (32, 48, 2), (48, 48, 1)):
        convolution = nn.Conv2d(fan_in, fan_out, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(fan_out), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _warp(images: Tensor, generator: torch.Generator) -> Tensor:
    turn, zoom, right, down = 2 * torch.rand(4, len(images), generator=generator) - 1
    cos, sin = (1.3 + 0.25 * zoom) * torch.stack([(1.4 * turn).cos(), (1.4 * turn).sin()])
    matrices = torch.stack([cos, -sin, 0.35 * right, sin, cos, 0.35 * down], 1).view(-1, 2, 3)
    grid = nn.functional.affine_grid(matrices, [len(images), 1, SIDE, SIDE], align_corners=False)
    warped = nn.functional.grid_sample(images, grid, align_corners=False)
    return warped.to(memory_format=torch.channels_last)
