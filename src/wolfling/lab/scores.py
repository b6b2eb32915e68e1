"""How good a model is: its mean loss, and the task's metric."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.lab.errors import InputError
from wolfling.lab.task import Loader, Metric, Task

Scores = dict[str, float]
"""The mean `"loss"` and, under its own name, the task's metric."""


@torch.no_grad()
def evaluate(model: nn.Module, task: Task, batches: Loader) -> Scores:
    """Score a model on a part of the task's data, and leave it in evaluation mode.

    Args:
        model: Any model that takes the task's inputs.
        task: Gives the loss and the metric.
        batches: Such as `task.validation` or `task.test`.

    Examples:
        >>> from wolfling import lab
        >>> task = lab.load_task("digits")
        >>> sorted(lab.evaluate(task.model(), task, task.test))
        ['accuracy', 'loss']
    """
    model.eval()
    tally = Tally(task)
    for inputs, targets in on_device(device_of(model), batches):
        outputs = model(inputs)
        tally.add(task.loss(outputs, targets), outputs, targets)
    return tally.scores()


def error(scores: Scores | None, metric: Metric) -> tuple[float, float]:
    """Rank scores, the best lowest: by the metric, then by the loss. `None` is a diverged run."""
    if scores is None or not all(map(math.isfinite, scores.values())):
        return math.inf, math.inf
    return -scores[metric] if metric == "accuracy" else scores[metric], scores["loss"]


class Tally:
    """Running means over batches, weighted by the number of targets that the loss counts."""

    def __init__(self, task: Task) -> None:
        self.metric = task.metric
        options = getattr(task.loss, "keywords", {})  # A partial has them, and a module attributes.
        self.padding = getattr(task.loss, "ignore_index", options.get("ignore_index", -100))
        self.loss, self.correct, self.count = 0.0, 0, 0

    def add(self, loss: Tensor, outputs: Any, targets: Tensor) -> float:
        """Count a batch and return its loss."""
        value, count = loss.item(), targets.numel()
        if targets.dtype == torch.int64:
            count = int(torch.count_nonzero(targets != self.padding))
        if count:
            self.loss += value * count
            self.count += count
        if self.metric == "accuracy":
            is_right = (_predictions(outputs, targets) == targets) & (
                targets.long() != self.padding
            )
            self.correct += int(torch.count_nonzero(is_right))
        return value

    def scores(self) -> Scores:
        """Return the means so far."""
        if not self.count:
            raise InputError("A loader gave no targets. It must give its batches on every pass.")
        loss = self.loss / self.count
        scores = {
            "accuracy": 100 * self.correct / self.count,
            "perplexity": torch.tensor(loss, dtype=torch.float64).exp().item(),  # May be inf.
            "loss": loss,
        }
        return {name: scores[name] for name in ("loss", self.metric)}


def _predictions(outputs: Any, targets: Tensor) -> Tensor:
    """Take the best class along dimension 1, as `cross_entropy` has them, or else the last."""
    shape = tuple(getattr(outputs, "shape", ()))
    if shape[1:] and not targets.is_floating_point():
        for classes in (1, len(shape) - 1):
            if shape[:classes] + shape[classes + 1 :] == targets.shape and shape[classes] > 1:
                return outputs.argmax(classes)
    raise InputError(
        "Accuracy needs class indices as targets, and a score for each of two or more classes. "
        f"The model gave {shape or type(outputs).__name__} for {targets.dtype} targets of "
        f'{tuple(targets.shape)}; try metric="loss".'
    )


def device_of(model: nn.Module) -> torch.device:
    """Return where a model's tensors are."""
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def on_device(device: str | torch.device, batches: Loader) -> Iterator[tuple[Tensor, Tensor]]:
    """Move each batch to a device as it is read."""
    return ((inputs.to(device), targets.to(device)) for inputs, targets in batches)
