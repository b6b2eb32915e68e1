"""Magnitude pruning, of single weights or of whole filters."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.compress.copies import recompute_batch_norm, working_copy
from wolfling.compress.coverage import MIN_SIZE, Excluded, Unit, covered
from wolfling.compress.magnitudes import zero_smallest as zero_by_score
from wolfling.ranges import UNIT


def prune(
    model: nn.Module,
    sparsity: float,
    *,
    by: Unit = "weight",
    data: Iterable[Any] | None = None,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> nn.Module:
    """Return a copy of the model with its smallest weights set to zero.

    The copy has the same layers and shapes, and no masks or hooks.

    Args:
        model: Any module. It is left as it is.
        sparsity: The share of the covered weights to remove, from 0 to 1.
        by: `"weight"` applies one threshold on magnitude to all covered tensors together.
            `"filter"` zeroes that share of each hidden dense or convolutional layer's
            filters, those of least L2 norm, but keeps at least one and every bias.
        data: Batches of training data, on which BatchNorm statistics are recomputed.
        min_size: Tensors with no more entries than this, or under two dimensions, stay whole.
        exclude: Layers or parameters of the model that stay whole too.

    Example:
        >>> pruned = prune(nn.Linear(100, 100), 0.95)
        >>> int(pruned.weight.count_nonzero())
        500
    """
    sparsity = UNIT.check("sparsity", sparsity)
    names = covered(model, by, min_size, exclude)
    pruned = working_copy(model, names)
    zero_smallest([pruned.get_parameter(name) for name in names], sparsity, by)
    if data is not None:
        recompute_batch_norm(pruned, data)
    return pruned


@torch.no_grad()
def zero_smallest(weights: Sequence[Tensor], sparsity: float, by: Unit) -> None:
    """Prune these tensors in place, as `prune` does."""
    if by == "weight":
        zero_by_score(weights, sparsity, "magnitude")
        return
    for weight in weights:
        count = min(round(sparsity * len(weight)), len(weight) - 1)
        weight[weight.flatten(1).double().norm(dim=1).argsort(stable=True)[:count]] = 0
