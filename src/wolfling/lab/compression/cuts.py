"""The three ways to cut a model down, and the measurement of what remains."""

import time
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import torch
from torch import Tensor, nn

from wolfling.compress import factorize, prune
from wolfling.compress.pruned_file import encode
from wolfling.lab.task import Task
from wolfling.lab.training import Scores, evaluate, seed_generators

By = Literal["weight", "filter", "rank"]

LEVELS: dict[By, tuple[float, ...]] = {
    "weight": (0.9, 0.95, 0.98),
    "filter": (0.5, 0.7, 0.8),
    "rank": (0.5, 0.8, 0.9),
}
"""The default shares to remove: of the covered weights, of filters, or of all parameters."""

BATCH_NORM_BATCHES = 20


@dataclass(frozen=True)
class Measurement:
    """A model after a cut.

    Attributes:
        file_bytes: The size of the file that `save_pruned` writes.
        inference_ms: The best of five times for one test batch.
    """

    validation: Scores
    test: Scores
    file_bytes: int
    inference_ms: float


def cut(model: nn.Module, task: Task, by: By, level: float) -> nn.Module:
    """Remove a share of the model, and recompute BatchNorm on the first training batches."""
    seed_generators(0)
    data = islice(task.train, BATCH_NORM_BATCHES)
    if by == "rank" and level:
        return factorize(model, budget=1 - level, data=data)
    return prune(model, level, by="weight" if by == "rank" else by, data=data)


def measure(model: nn.Module, task: Task) -> Measurement:
    """Score a model, weigh its file and time it."""
    validation, test = (evaluate(model, task, part) for part in (task.validation, task.test))
    inputs = next(iter(task.test))[0].to(next(model.parameters()).device)
    seconds = min(_seconds(model.eval(), inputs) for _ in range(5))
    return Measurement(validation, test, len(encode(model)), 1e3 * seconds)


@torch.no_grad()
def _seconds(model: nn.Module, inputs: Tensor) -> float:
    start = time.perf_counter()
    model(inputs)
    if not inputs.is_cpu:
        torch.accelerator.synchronize()
    return time.perf_counter() - start
