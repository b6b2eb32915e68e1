"""Zero the least important single weights, by magnitude or by the LAMP score."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Score = Literal["lamp", "magnitude"]
Array = NDArray[Any]


@torch.no_grad()
def zero_smallest(weights: Sequence[Tensor], sparsity: float, score: Score = "lamp") -> None:
    """Zero exactly this share of the tensors' entries, in place, under one threshold.

    Of entries that tie, the first go first.
    """
    count = round(sparsity * sum(weight.numel() for weight in weights))
    if score == "magnitude":
        masks = smallest([_magnitudes(weight) for weight in weights], count)
    else:
        # LAMP keeps the order within a tensor, so it only decides how many each one loses.
        chosen = smallest([_sorted_lamp(weight) for weight in weights], count)
        masks = [
            smallest([_magnitudes(weight)], int(np.count_nonzero(mask)))[0]
            for weight, mask in zip(weights, chosen, strict=True)
        ]
    for weight, mask in zip(weights, masks, strict=True):
        weight.masked_fill_(torch.from_numpy(mask).view(weight.shape).to(weight.device), 0)


def smallest(arrays: Sequence[Array], count: int) -> list[Array]:
    """Return masks of the `count` smallest of all the arrays' values. Ties go by index."""
    if not count:
        return [np.zeros(len(array), bool) for array in arrays]
    pooled = np.concatenate(arrays)
    pooled.partition(count - 1)  # Many times faster than torch.kthvalue.
    threshold = pooled[count - 1]
    ties = np.count_nonzero(pooled[:count] == threshold)
    masks = []
    for array in arrays:
        masks.append(mask := array < np.array([threshold]))
        if ties:
            tied = np.flatnonzero(array == np.array([threshold]))[:ties]
            mask[tied] = True
            ties -= len(tied)
    return masks


def _sorted_lamp(weight: Tensor) -> Array:
    """Return each square over the sum of the squares that are no smaller, in ascending order."""
    ascending = np.sort(_magnitudes(weight))
    if not ascending[-1]:
        return ascending
    squares = np.divide(ascending, ascending[-1], dtype=np.float64)
    squares *= squares
    squares /= squares[::-1].cumsum()[::-1]
    return squares.astype(np.float32)


def _magnitudes(weight: Tensor) -> Array:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return weight.detach().flatten().abs().to("cpu", dtype).numpy()
