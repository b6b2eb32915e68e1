"""The trained models that are compressed. Each is trained once, and its weights are kept."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from torch import nn
from tqdm.auto import tqdm

from wolfling.lab import models, schedules
from wolfling.lab.data import Location
from wolfling.lab.task import Batches, Task
from wolfling.lab.tasks.images import cifar10, crop_and_flip
from wolfling.lab.tasks.intents import banking77
from wolfling.lab.tasks.pretrained import distilgpt2


def small_resnet() -> nn.Module:
    """ResNet-8 with 48, 96 and 192 channels, at half the images' resolution after its stem."""
    model = models.resnet34(48, (1, 1, 1))
    model.insert(1, nn.MaxPool2d(2))
    return model


def cifar10_resnet(where: Location) -> Task:
    """`small_resnet` on CIFAR-10, for six epochs of shifted and mirrored images."""
    task = cifar10(where)
    plain = task.train
    assert isinstance(plain, Batches)
    train = replace(plain, transform=lambda pixels: crop_and_flip(plain.transform(pixels)))
    return replace(task, model=small_resnet, train=train, epochs=6, name="cifar10-resnet")


@dataclass(frozen=True)
class Recipe:
    """How a task's model is trained and compressed.

    Attributes:
        lr: AdamW's rate, on the labels.
        spared: The layers that every method leaves dense, beside the embeddings.
        extra_epochs: The length of the distillation, if there is one.
        channels: The share of channels whose removal leaves about a fifth of the weights.
    """

    task: Callable[[Location], Task]
    lr: float
    spared: tuple[str, ...] = ()
    extra_epochs: int = 0
    distilling_lr: float = 6e-4
    channels: float = 0.8


RECIPES = {
    "banking77": Recipe(banking77, 3e-4, ("head",), extra_epochs=4),
    "distilgpt2": Recipe(distilgpt2, 3e-4),
    "cifar10-resnet": Recipe(
        cifar10_resnet, 5e-3, ("0", "8"), extra_epochs=2, distilling_lr=2e-3, channels=0.55
    ),
}


def trained(task: Task, folder: Path) -> nn.Module:
    """Return the task's dense model, from the folder if it is there."""
    torch.manual_seed(0)
    model, path = task.model(), folder / f"{task.name}.safetensors"
    if path.exists():
        load_model(model, path)
    else:
        train(model, task, RECIPES[task.name].lr, task.epochs)
        folder.mkdir(parents=True, exist_ok=True)
        save_model(model, str(path))
    return model.eval()


def train(model: nn.Module, task: Task, lr: float, epochs: int) -> None:
    """Train on the labels with AdamW, under bfloat16 autocast."""
    steps = epochs * len(task.train)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr, weight_decay=0.1, fused=True)
    factor = partial(schedules.warmup_linear, total=steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    model.train()
    batches = (batch for _ in range(epochs) for batch in task.train)
    for inputs, targets in tqdm(batches, task.name, steps, leave=False, disable=None):
        with torch.autocast("cpu", torch.bfloat16):
            loss = task.loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval()
