"""A task for a convolutional network that needs no download and trains in seconds."""

from functools import partial

import torch
from torch import Tensor, nn

from wolfling.lab import models, schedules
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
        parts.append(Batches(images, part.targets.repeat(copies), 60, part.shuffle))
    train, validation, test = parts
    return Task(
        partial(models.small_cnn, (16, 32, 64), channels=1, side=SIDE),
        train,
        validation,
        test,
        epochs=2,
        schedule=schedules.warmup_linear,
        name="warped-digits",
        note="A small CNN on distorted UCI optical digits (Alpaydin and Kaynak, CC BY 4.0).",
    )


def _warp(images: Tensor, generator: torch.Generator) -> Tensor:
    turn, zoom, right, down = 2 * torch.rand(4, len(images), generator=generator) - 1
    cos, sin = (1.3 + 0.25 * zoom) * torch.stack([(0.7 * turn).cos(), (0.7 * turn).sin()])
    matrices = torch.stack([cos, -sin, 0.35 * right, sin, cos, 0.35 * down], 1).view(-1, 2, 3)
    grid = nn.functional.affine_grid(matrices, [len(images), 1, SIDE, SIDE], align_corners=False)
    warped = nn.functional.grid_sample(images, grid, align_corners=False)
    return warped.to(memory_format=torch.channels_last)
