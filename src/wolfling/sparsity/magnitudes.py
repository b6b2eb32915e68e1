"""Pruning in one shot: zero the least important weights or blocks, by magnitude or LAMP's score."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wolfling.engine.topk import largest
from wolfling.sparsity.blocks import block_norms, spread_blocks

Score = Literal["lamp", "magnitude"]
Array = NDArray[Any]


@torch.no_grad()
def zero_smallest(weights: Sequence[Tensor], sparsity: float, score: Score = "lamp") -> None:
    """Zero exactly this share of the tensors' entries, in place, under one threshold.

    Of entries that tie, the earliest are kept.
    """
    for weight, is_removed in zip(weights, _smallest(weights, sparsity, score), strict=True):
        weight.masked_fill_(is_removed, 0)


@torch.no_grad()
def zero_smallest_blocks(
    input_axes: Mapping[Tensor, int], sparsity: float, score: Score = "lamp"
) -> None:
    """As `zero_smallest`, for the blocks of some tensors. A block's magnitude is its norm."""
    norms = [block_norms(weight, axis) for weight, axis in input_axes.items()]
    masks = _smallest(norms, sparsity, score)
    for (weight, axis), is_removed in zip(input_axes.items(), masks, strict=True):
        weight.masked_fill_(spread_blocks(is_removed, weight, axis), 0)


def _smallest(tensors: Sequence[Tensor], sparsity: float, score: Score) -> Iterator[Tensor]:
    """Yield a mask of each tensor's entries that are to go."""
    sizes = [tensor.numel() for tensor in tensors]
    scores = np.concatenate(
        [(_sorted_lamp if score == "lamp" else _magnitudes)(x) for x in tensors]
    )
    pooled = largest(scores, len(scores) - round(sparsity * len(scores)))
    del scores
    for tensor, kept in zip(tensors, np.split(pooled, np.cumsum(sizes)[:-1]), strict=True):
        if score == "lamp":  # It keeps the order within a tensor, so it only decides how many stay.
            kept = largest(_magnitudes(tensor), int(np.count_nonzero(kept)))
        yield torch.from_numpy(~kept).view(tensor.shape).to(tensor.device)


def _sorted_lamp(tensor: Tensor) -> Array:
    """Return each square over the sum of the squares that are no smaller, in ascending order."""
    ascending = np.sort(_magnitudes(tensor))
    if not ascending[-1]:
        return ascending
    squares = np.divide(ascending, ascending[-1], dtype=np.float64)
    squares *= squares
    squares /= squares[::-1].cumsum()[::-1]
    return squares.astype(np.float32)


def _magnitudes(tensor: Tensor) -> Array:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().flatten().abs().to("cpu", dtype).numpy()
