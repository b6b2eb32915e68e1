"""What a budget needs of the groups among which it chooses."""

from abc import ABC, abstractmethod
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wolfling.engine.bucket import Arguments, Mask, Outputs
from wolfling.engine.entry import StepTensors
from wolfling.engine.plan import Plan

Pools: TypeAlias = dict[tuple[int, ...], int]
"""How many groups each set of tensors keeps between them. A tensor is known by its position."""


class Thresholds(NamedTuple):
    """Where the kept groups end, with a number for each position in the plan.

    Attributes:
        scores: The least score that is kept.
        ties: The index from which a group with exactly that score is removed, if the grouping
            has not broken the ties itself.
        is_emptied: Whether the tensor keeps nothing.
    """

    scores: NDArray[np.float64]
    ties: NDArray[np.float64]
    is_emptied: Mask

    @classmethod
    def keeping_all(cls, tensors: int) -> "Thresholds":
        return cls(np.zeros(tensors), np.zeros(tensors), np.zeros(tensors, np.bool_))


class Grouping(ABC):
    """Divides each tensor into groups, and runs the phases that rank and write them."""

    @abstractmethod
    def count(self, tensors: StepTensors, position: int) -> int:
        """Return the number of a tensor's groups."""

    @abstractmethod
    def count_nonzero(self, tensors: StepTensors, position: int) -> int:
        """Return the number of a tensor's groups that it now keeps."""

    @abstractmethod
    def select(self, plan: Plan, tensors: StepTensors, among: Mask, pools: Pools) -> Thresholds:
        """Find the groups with the highest scores in each pool. The weights stay as they are."""

    @abstractmethod
    def write(self, plan: Plan, tensors: StepTensors, among: Mask, arguments: Arguments) -> Outputs:
        """Keep the groups that were selected. Return `write_kept`'s sums over unsharded tensors."""
