"""The three ways to compress a model, and the measurement of what remains."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from statistics import median
from typing import Any, Literal

import torch
from torch import Tensor, nn

from wolfling.compress import factorize, prune, shrink
from wolfling.compress.pruned_file import encode
from wolfling.lab.scores import Scores, device_of, evaluate, on_device
from wolfling.lab.task import Task
from wolfling.lab.timing import interleave, seconds
from wolfling.lab.training import BATCH_NORM_BATCHES, seed_generators
from wolfling.layers import to_sparse

By = Literal["weight", "filter", "rank"]

LEVELS: dict[By, tuple[float, ...]] = {
    "weight": (0.9, 0.95, 0.98),
    "filter": (0.5, 0.7, 0.8),
    "rank": (0.5, 0.8, 0.9),
}
"""The default shares to remove: of the covered weights, of channels, or of all parameters."""

ROUNDS = 3


@dataclass(frozen=True)
class Measurement:
    """A compressed model.

    Attributes:
        sparsity: The share of all the model's parameters that are zero or gone.
        file_bytes: The size of the file that `save_pruned` writes.
        inference_ms: The median time for one test batch.
        speedup: The time before compression over that time, from interleaved rounds.
    """

    validation: Scores
    test: Scores
    sparsity: float
    file_bytes: int
    inference_ms: float
    speedup: float


def compressed(model: nn.Module, task: Task, by: By, level: float) -> nn.Module:
    """Remove a share of the model, and correct BatchNorm on the first training batches.

    Frozen weights are not pruned, since no method could train them for it.
    """
    if not level:
        return model
    seed_generators(0, loader=task.train)
    data = list(islice(on_device(device_of(model), task.train), BATCH_NORM_BATCHES))
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    if by == "rank":
        return factorize(model, budget=1 - level, data=data)
    return prune(model, level, by=by, data=data, refit=False, exclude=frozen)


def _deployed(model: nn.Module, example: Tensor, by: By) -> nn.Module:
    """Return a pruned model as it is run: narrowed, or on sparse kernels where there are any."""
    if by == "filter":
        return shrink(model, example)
    if by == "weight" and all(p.is_cpu and p.dtype == torch.float32 for p in model.parameters()):
        with warnings.catch_warnings(action="ignore"):  # The table shows if nothing is gained.
            return to_sparse(model, example)
    return model


@torch.no_grad()
def measure(model: nn.Module, task: Task, by: By, levels: Sequence[float]) -> list[dict[str, Any]]:
    """Compress a model to each level. Score each result, weigh its file and time it."""
    device = device_of(model)
    inputs = next(iter(task.test))[0].to(device)
    found, total = [], sum(param.numel() for param in model.parameters())
    for level in levels:
        small = compressed(model, task, by, level)
        validation, test = (evaluate(small, task, part) for part in (task.validation, task.test))
        fast = _deployed(small, inputs, by) if level else small
        size = len(encode(fast if by == "filter" else small))
        trials = [partial(seconds, partial(m.eval(), inputs), device.type) for m in (model, fast)]
        before, after = map(median, interleave(trials, ROUNDS))
        sparsity = 1 - sum(int(param.count_nonzero()) for param in small.parameters()) / total
        found.append(Measurement(validation, test, sparsity, size, 1e3 * after, before / after))
    return list(map(asdict, found))
