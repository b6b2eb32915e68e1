"""One-shot pruning, of single weights or of whole channels."""

from collections.abc import Iterable
from typing import Any

from wolfling.compress.coverage import check_finite, covered, named_tensors
from wolfling.compress.statistics import settle_statistics
from wolfling.compress.structured.choosing import By, covered_channels, is_by_weight
from wolfling.model.copies import Model, working_copy
from wolfling.model.examples import peek
from wolfling.model.selection import MIN_SIZE, Excluded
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

    The copy has the same layers and shapes, and no masks or hooks.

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
            first batch of `data` or on an input that it infers from the layers.
        data: Batches of training data, on which BatchNorm's statistics are recomputed. A batch is
            the input, a sequence that starts with it, or a dict of keyword arguments.
        min_size: Tensors with no more entries than this, or under two dimensions, stay whole. By
            channel, so do groups with no more weights than this.
        exclude: What stays whole too: names, glob patterns, layer classes, layers or parameters.

    Raises:
        ValueError: The input of a BatchNorm layer changes, and there is no `data`.

    Examples:
        >>> pruned = wf.prune(nn.Linear(100, 100), 0.95)
        >>> int(pruned.weight.count_nonzero())
        500
    """
    sparsity = UNIT.check("sparsity", sparsity)
    if is_by_weight(by):
        check_finite(weights := covered(model, min_size=min_size, exclude=exclude))
        pruned = working_copy(model)
        zero_smallest([pruned.get_parameter(name) for name in weights], sparsity)
    else:
        example, data = (None, None) if data is None else peek(data)
        found, matrices = covered_channels(model, by, example, min_size, exclude)
        check_finite(matrices)
        found.zero_weakest(named_tensors(pruned := working_copy(model)), sparsity)
    settle_statistics(model, pruned, data)
    return pruned
