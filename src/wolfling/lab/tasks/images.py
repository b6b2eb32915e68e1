"""Image classification tasks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from wolfling.lab import data, models
from wolfling.lab.task import Batches, Task

Labelled = tuple[Tensor, Tensor]
HELD_OUT = 5_000


def digits() -> Task:
    """An MLP on scikit-learn's bundled 8×8 digits."""
    from sklearn.datasets import load_digits  # Takes a second, which other tasks are spared.

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    rest, test = _split((images[order].float() / 16, labels[order]), 360)
    return Task(
        partial(models.mlp, 64, 256, 128, 10),
        *_loaders(*_split(rest, 237), test, size=50, transform=lambda images: images),
        epochs=20,
        name="digits",
        note="MLP 64-256-128-10 on the UCI optical digits (Alpaydin and Kaynak, CC BY 4.0).",
    )


def mnist(where: data.Location) -> Task:
    """LeNet-5 on MNIST."""
    rest, test = data.read_mnist(where)
    return Task(
        models.lenet5,
        *_loaders(*_split(rest), test, size=50, transform=_standardize(0.1307, 0.3081)),
        name="mnist",
        note="LeNet-5 on MNIST (LeCun and Cortes, CC BY-SA 3.0)." + _shortfall(rest, 60_000),
    )


def fashion_mnist(where: data.Location) -> Task:
    """An MLP on Fashion-MNIST."""
    rest, test = data.read_mnist(where, data.FASHION_MNIST)
    return Task(
        partial(models.mlp, 784, 300, 100, 10),
        *_loaders(*_split(rest), test, size=100, transform=_standardize(0.286, 0.353)),
        name="fashion-mnist",
        note="MLP 784-300-100-10 on Fashion-MNIST (Zalando, MIT)." + _shortfall(rest, 60_000),
    )


def cifar10(where: data.Location) -> Task:
    """A small CNN on CIFAR-10. Training images stand in for a test batch that is cut short."""
    rest, test = data.read_cifar10(where)
    note = "CIFAR-10 (Krizhevsky 2009)."
    note += _shortfall(rest, 50_000)
    if len(test[0]) < len(rest[0]) // 5:
        found = len(test[0])
        rest, test = _split(rest)
        note += (
            f" test_batch.bin has only {found:,} images, so the test figures are on the last"
            f" {len(test[0]):,} training images, held out."
        )
    return Task(
        models.small_cnn,
        *_loaders(*_split(rest), test, size=100, transform=_standardize(0.473, 0.252)),
        epochs=4,
        name="cifar10",
        note=note,
    )


def crop_and_flip(images: Tensor) -> Tensor:
    """Shift each image of (n, channels, side, side) by up to 4 pixels, and mirror half of them."""
    count, _, side, _ = images.shape
    padded = torch.nn.functional.pad(images, [4] * 4).permute(0, 2, 3, 1)
    rows, columns = torch.randint(9, (2, count, 1)) + torch.arange(side)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    crops = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return crops.permute(0, 3, 1, 2)


def _shortfall(train: Labelled, published: int) -> str:
    """Tell the reader of a report if the files hold only a part of the data set."""
    found = len(train[1])
    return f" The files hold {found:,} training images, not {published:,}." * (found != published)


def _split(part: Labelled, held_out: int = HELD_OUT) -> tuple[Labelled, Labelled]:
    """Set the last examples apart, but never more than a quarter of them."""
    images, labels = part
    cut = len(labels) - min(held_out, len(labels) // 4)
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])


def _standardize(mean: float, deviation: float) -> Callable[[Tensor], Tensor]:
    """Turn stored pixels into the model's input, channels last in memory as CPUs prefer."""
    return lambda pixels: pixels.float().sub_(255 * mean).div_(255 * deviation).permute(0, 3, 1, 2)


def _loaders(
    train: Labelled,
    validation: Labelled,
    test: Labelled,
    size: int,
    transform: Callable[[Tensor], Tensor],
) -> tuple[Batches, Batches, Batches]:
    batches = partial(Batches, size=size, transform=transform)
    return batches(*train, shuffle=True), batches(*validation), batches(*test)
