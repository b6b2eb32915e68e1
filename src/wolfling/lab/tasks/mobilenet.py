"""The kind of convolutional network that runs on small devices."""

from dataclasses import replace

from wolfling.lab import data, models, schedules
from wolfling.lab.task import Batches, Task
from wolfling.lab.tasks.images import fashion_mnist

STEPS, BATCH = 600, 64


def mobilenet(where: data.Location) -> Task:
    """A MobileNetV2-style network on Fashion-MNIST, for 600 steps of 64 images."""
    task = fashion_mnist(where)
    assert isinstance(task.train, Batches)
    return replace(
        task,
        model=models.mobilenet,
        train=replace(task.train, size=BATCH).head(STEPS * BATCH),
        epochs=1,
        schedule=schedules.warmup_linear,
        name="mobilenet",
        note="A MobileNetV2-style network on Fashion-MNIST (Zalando, MIT).",
    )
