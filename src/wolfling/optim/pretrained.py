"""Tells a trained model from a freshly initialised one, by its matrices' largest singular values.

With independent entries of root mean square σ, that value is close to `σ·(√rows + √columns)`, and
an orthogonal matrix has less. Training adds a few directions that stand well above it.
"""

import math
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from wolfling.engine import shards
from wolfling.optim import lookup

LEAST_SIDE = 16
"""A smaller matrix is too noisy to judge."""
TRAINED_RATIO = 1.25
_SAMPLE, _ITERATIONS = 15, 8


def peek(params: ParamsT) -> tuple[ParamsT, list[Tensor]]:
    """Return an optimizer's argument, still unread, and the tensors by which to judge its model.

    Where the model is known, its frozen tensors count too, so an adapter does not hide them.
    """
    if (model := lookup.given_model(params)) is not None:
        return params, list(model.parameters())
    if isinstance(params, Tensor | set):  # torch will refuse these.
        return params, []
    items: list[Any] = list(params)
    tensors = []
    for item in items:
        if isinstance(item, dict) and isinstance(item.get("params"), Iterator):
            item["params"] = list(item["params"])
        held = item.get("params", ()) if isinstance(item, dict) else [item]
        for entry in [held] if isinstance(held, Tensor) else held:
            tensors.append(entry[-1] if isinstance(entry, tuple) else entry)
    return items, [tensor for tensor in tensors if isinstance(tensor, Tensor)]


@torch.no_grad()
def look_trained(tensors: Iterable[Tensor]) -> bool:
    """Tell whether most of the matrices among some tensors have been trained."""
    matrices = list(filter(_can_be_judged, tensors))
    sample = matrices[:: math.ceil(len(matrices) / _SAMPLE) or 1]
    return bool(sample) and median(map(_peak_over_random, sample)) > TRAINED_RATIO


def _can_be_judged(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or not tensor.is_floating_point():
        return False
    return tensor.ndim > 1 and min(len(tensor), tensor.shape[1:].numel()) >= LEAST_SIDE


def _peak_over_random(tensor: Tensor) -> float:
    """Return the largest singular value, by power iteration, over that of a random matrix."""
    matrix = shards.gather(tensor).flatten(1).float()
    rows, columns = matrix.shape
    vector = torch.arange(columns, device=matrix.device).square().cos()
    for _ in range(_ITERATIONS):
        vector = torch.nn.functional.normalize(matrix.mT @ (matrix @ vector), dim=0, eps=1e-30)
    random_peak = float(matrix.norm()) * (rows**-0.5 + columns**-0.5)
    return float((matrix @ vector).norm()) / random_peak if random_peak else 0.0
