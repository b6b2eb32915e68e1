"""One-shot pruning, of single weights or of channels."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from wolfling.compress.coverage import check_finite, covered
from wolfling.compress.statistics import settle_statistics
from wolfling.compress.structured.choosing import By, covered_channels, is_by_weight
from wolfling.model.copies import Model, working_copy
from wolfling.model.examples import peek
from wolfling.model.selection import MIN_SIZE, Excluded
from wolfling.model.tensors import named_tensors
from wolfling.ranges import UNIT
from wolfling.sparsity.magnitudes import zero_smallest


def prune(
    model: Model,
    sparsity: float,
    *,
    by: By = "weight",
    data: Iterable[Any] | None = None,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> Model:
    """Return a copy of the model with its least important weights set to zero.

    The copy has the same layers and shapes, and no masks or hooks. Only matrices, kernels and
    embedding tables are pruned, never gains or biases.

    By weight, one threshold applies to all covered tensors. It is on the LAMP score (Lee et al.
    2021, "Layer-adaptive sparsity for the magnitude-based pruning"), which a tensor's scale cannot
    sway:

        score(w) = w² / Σ v², over the entries v of the same tensor with |v| ≥ |w|

    By channel, each group loses the channels that its readers weigh least, and `shrink` can then
    remove them. A model's outputs never lose a channel.

    Args:
        model: Any module. It is left as it is.
        sparsity: The share to remove, from 0 to 1: of the covered weights, or of each group's
            channels.
        by: `"weight"`, or the result of `channels`. `"filter"` finds the channels itself, on the
            first batch of `data`. Only a `Sequential` that starts with a `Linear` needs none.
        data: Batches of training data, on which BatchNorm's statistics are corrected. A batch is
            the input, a sequence that starts with it, or a dict of keyword arguments.
        min_size: Matrices with no more entries than this are left as they are. By channel, so are
            groups with no more weights than this.
        exclude: What is left too: names, glob patterns, layer classes, layers or parameters.

    Raises:
        ValueError: The input of a BatchNorm layer changes, and there is no `data`.

    Examples:
        >>> pruned = wf.prune(nn.Linear(100, 100), 0.95)
        >>> int(pruned.weight.count_nonzero())
        500
    """
    sparsity = UNIT.check("sparsity", sparsity)
    weights: Mapping[str, torch.Tensor]
    if is_by_weight(by):
        check_finite(weights := covered(model, min_size=min_size, exclude=exclude))
        tensors = named_tensors(pruned := working_copy(model))
        zero_smallest([tensors[name] for name in weights], sparsity)
    else:
        example, data = (None, None) if data is None else peek(data)
        found, weights = covered_channels(model, by, example, min_size, exclude)
        check_finite(weights)
        tensors = named_tensors(pruned := working_copy(model))
        found.zero_weakest({name: tensors[name] for name in weights}, sparsity)
    changed = {weight for name, weight in weights.items() if not torch.equal(weight, tensors[name])}
    settle_statistics(model, pruned, changed, data)
    return pruned
