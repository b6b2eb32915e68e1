"""The FWAdaBound paper's five networks, at three sizes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import cast

from torch import nn

from wolfling.lab import data, models, schedules
from wolfling.lab.task import Batches, Loader, Task
from wolfling.lab.tasks.images import cifar10, crop_and_flip
from wolfling.lab.tasks.text import language_task
from wolfling.lab.training import seed_generators

NARROW_EPOCHS = 5


@dataclass(frozen=True)
class Workload:
    """A network and its data, with the settings that differ between images and text.

    Attributes:
        full: The published network and recipe.
        narrow: A relative that trains in under a minute on one core.
        final_lr: AdaBound's, as published for this network.
        adam_rates: The rates searched for Adam and AdaBound on the narrow network.
        fw_rates: Five rates for FWAdaBound, of which the narrow network gets the middle three.
    """

    full: Task
    narrow: Task
    weight_decay: float
    final_lr: float
    adam_rates: list[float]
    fw_rates: list[float]

    def glimpse(self, steps: int) -> Task:
        """Return the published network on its first batches, with a tenth as many to score it."""
        full = self.full
        seed_generators(0)  # Fixes the crops.
        train = list(islice(_smaller(full.train), steps))
        validation, test = (
            list(islice(_smaller(part), steps // 10)) for part in (full.validation, full.test)
        )
        return replace(
            full, train=train, validation=validation, test=test, epochs=1, schedule=schedules.linear
        )


def _smaller(loader: Loader) -> Loader:
    """Cut batches of images to 16. Text is left as it is."""
    if isinstance(loader, Batches):
        return replace(loader, size=16, shuffle=False)
    return loader


def _images(
    name: str, full: Callable[[], nn.Module], narrow: Callable[[], nn.Module], where: data.Location
) -> Workload:
    task = cifar10(where)
    train = cast(Batches, task.train)
    augmented = replace(train, size=128, transform=lambda x: crop_and_flip(train.transform(x)))
    subset = replace(train.head(16_000), size=64)
    return Workload(
        replace(
            task, model=full, train=augmented, epochs=200, schedule=schedules.drops(0.75), name=name
        ),
        replace(
            task,
            model=lambda: nn.Sequential(nn.AvgPool2d(2), narrow()),
            train=subset,
            epochs=NARROW_EPOCHS,
            name=f"narrow {name.partition('-')[0]}",
            note=f"Fewer blocks, half resolution, {len(subset.inputs):,} images. {task.note}",
        ),
        weight_decay=5e-4,
        final_lr=0.1,
        adam_rates=[3e-3, 1e-2, 3e-2],
        fw_rates=[3e-4, 1e-3, 3e-3, 1e-2, 3e-2],
    )


def _text(layers: int, where: data.Location) -> Workload:
    texts = data.read_ptb(where)
    name = f"{layers}-layer LSTM"
    full = language_task(texts, layers=layers)
    short = [
        text[:size].clamp(max=999)
        for text, size in zip(texts, (175_000, 35_000, None), strict=True)
    ]
    narrow = language_task(
        short, length=35, layers=layers, width=48, hidden=64, regularization=0.25
    )
    return Workload(
        replace(full, epochs=200, schedule=schedules.drops(0.5, 0.725), name=name),
        replace(
            narrow,
            epochs=NARROW_EPOCHS,
            name=f"narrow {name}",
            note=f"A vocabulary of 1,000, {len(short[0]):,} training tokens. {narrow.note}",
        ),
        weight_decay=1.2e-6,
        final_lr=30,
        adam_rates=[1e-2, 3e-2, 1e-1],
        fw_rates=[3e-2, 1e-1, 3e-1, 1.0, 3.0],
    )


WORKLOADS: dict[str, Callable[[data.Location], Workload]] = {
    "resnet": partial(
        _images, "ResNet-34", models.resnet34, partial(models.resnet34, 8, (1, 1, 1))
    ),
    "densenet": partial(
        _images, "DenseNet-121", models.densenet121, partial(models.densenet121, 4, (2, 2, 2))
    ),
    **{f"lstm{layers}": partial(_text, layers) for layers in (1, 2, 3)},
}
