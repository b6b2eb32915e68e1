"""Training to an exact share of zeros, and keeping the zeros that a model has.

config            `Sparsity`, as the user gives it
coverage          which tensors it applies to
records           how parameter groups hold it, and its progress, as plain data
methods           the method that each tensor then takes
schedule          the level at each step
straight_through  the formulas for one tensor: its move, scores and shrinkage
groupings/        what is kept or removed as one: a weight, a block or a channel
budget            the choice among groups: how many each tensor keeps
coordinators      what carries each `Sparsity` through a step
fixed             `sparsity="fixed"`
magnitudes        pruning in one shot
"""

from wolfling.sparsity.blocks import (
    BLOCK_SIZE,
    block_norms,
    block_sums,
    input_axis,
    spread_blocks,
)
from wolfling.sparsity.config import Sparsity
from wolfling.sparsity.magnitudes import Score, zero_smallest, zero_smallest_blocks
from wolfling.sparsity.schedule import cubic_ramp

__all__ = [
    "BLOCK_SIZE",
    "Score",
    "Sparsity",
    "block_norms",
    "block_sums",
    "cubic_ramp",
    "input_axis",
    "spread_blocks",
    "zero_smallest",
    "zero_smallest_blocks",
]
