"""What the sets that shape a network's layers have in common."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from wolfling import ops
from wolfling.model.selection import MIN_SIZE, is_covered
from wolfling.ranges import FRACTION, NON_NEGATIVE
from wolfling.sets.base import Ball, FusedOracle, l2_size


@dataclass(frozen=True, kw_only=True)
class LayerBall(FusedOracle, Ball):
    """A ball for weight matrices and kernels, which leaves biases and small tensors free.

    Args:
        min_size: The ball applies to tensors with two or more dimensions and more entries than
            this.
    """

    min_size: int = MIN_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "min_size", int(NON_NEGATIVE.check("min_size", self.min_size)))

    def covers(self, x: Tensor) -> bool:
        return is_covered(x, self.min_size)


@dataclass(frozen=True)
class FractionBall(LayerBall):
    """A ball whose vertices keep a fraction of a tensor's entries, filters or singular values.

    Args:
        fraction: The share that a vertex keeps, rounded up to an integer k.
    """

    metric: ClassVar[str] = "euclidean"
    sized_by_norm: ClassVar[bool] = False
    fraction: float

    def __post_init__(self) -> None:
        super().__post_init__()
        FRACTION.check_field(self, "fraction")

    def k(self, total: int) -> int:
        return ops.count_of(self.fraction, total)

    def size(self, x: Tensor) -> float:
        return l2_size(x)


def as_matrix(x: Tensor) -> Tensor:
    """View a kernel as a matrix with a row for each filter."""
    return x.reshape(len(x), -1)
