"""The method that each tensor takes, given its group's `"sparsity"` and constraint."""

from collections.abc import Hashable

from wolfling.methods.base import Method
from wolfling.methods.frank_wolfe import FrankWolfe
from wolfling.model.channels import Channels
from wolfling.sets import Ball, Box, ConvexSet, NuclearBall, SpectralBall, SpectralKSupport
from wolfling.sparsity import records
from wolfling.sparsity.coverage import Coverage
from wolfling.sparsity.fixed import FixedZeros
from wolfling.sparsity.groupings.block import SparseBlocks
from wolfling.sparsity.groupings.weight import SparseWeights
from wolfling.sparsity.in_ball import SparseInBall, conflict
from wolfling.sparsity.keys import EXCLUDED, INPUT_AXES, Group


def methods_of(
    group: Group, constraint: ConvexSet | None, dense: Method, find_models: records.Models
) -> tuple[Method, dict[int, Method]]:
    """Return a serialised group's method, and by index those of the tensors that take another.

    Args:
        dense: The method that the group would have without its `"sparsity"`.
    """
    if group["sparsity"] is None:
        return dense, {}
    if group["sparsity"] == records.FIXED:
        _check_takes_zeros(constraint)
        coverage = Coverage([group], find_models())
        free = [i for i, param in enumerate(group["params"]) if coverage.is_misshapen(param)]
        return FixedZeros(dense), dict.fromkeys(free, dense)

    sparsity = records.from_text(group["sparsity"])
    if isinstance(sparsity.by, Channels) and isinstance(constraint, Ball | Box | None):
        return dense, {}  # Channels are zeroed after the update, which keeps a tensor in its ball.
    ball = dense if isinstance(dense, FrankWolfe) and isinstance(constraint, SpectralBall) else None
    is_growing_box = isinstance(constraint, Box) and constraint.grows  # FWAdaBound's own.
    if constraint and not (ball or is_growing_box):
        raise conflict(type(constraint).__name__)
    method: Method = SparseWeights(sparsity.min_size)
    others: dict[int, Method] = {}
    if sparsity.by == "block":
        method = SparseBlocks(sparsity.min_size)
        axes = enumerate(group[INPUT_AXES])
        others = {index: SparseBlocks(sparsity.min_size, axis) for index, axis in axes}
    if ball:
        method = SparseInBall(method, ball)
        others = {index: SparseInBall(other, ball) for index, other in others.items()}
    return method, others | dict.fromkeys(group.get(EXCLUDED, ()), method.fallback)


def identity(group: Group) -> Hashable:
    """Return all that `methods_of` reads of a group, beside its options."""
    if group["sparsity"] == records.FIXED:
        return tuple(map(id, group["params"]))
    return group["sparsity"] and (tuple(group.get(EXCLUDED, ())), tuple(group.get(INPUT_AXES, ())))


def _check_takes_zeros(constraint: ConvexSet | None) -> None:
    """Refuse a set that a tensor leaves when some of its weights are zeroed."""
    if isinstance(constraint, Box):
        takes_zeros = constraint.has_radius or constraint.bounds()[0] <= 0 <= constraint.bounds()[1]
    else:
        is_low_rank = isinstance(constraint, NuclearBall | SpectralKSupport)
        takes_zeros = isinstance(constraint, Ball | None) and not is_low_rank
    if not takes_zeros:
        raise ValueError(
            f"sparsity='fixed' would take the weights out of their {type(constraint).__name__}: "
            "give a group one or the other"
        )
