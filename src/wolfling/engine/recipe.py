"""Everything about a group that decides which code its step runs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from wolfling.ops import Value
from wolfling.rules.base import SCALAR, SIGNED, Options, Rule, Slot
from wolfling.rules.sensitivity import GradientSensitive
from wolfling.sets import Box, ConvexSet

SIZES = ("radius", "next_radius", "last_radius", "taper")
"""The entries of the state that a set fills when it is fitted to a tensor."""

_SLOTS = {
    "step": SCALAR,
    "previous_grad": SIGNED,
    "owed": Slot("signed", steady=True),  # On a box it stays at 0 until a limit binds.
    **dict.fromkeys(SIZES, SCALAR),
}


@dataclass(frozen=True)
class Recipe:
    """A rule, factor, constraint and storage. The values of `variables` come with each step.

    Attributes:
        constants: The options that are compiled in: flags, and numbers that are zero.
        variables: The names of the other options.
        state_dtype: A small format for the state, or None for full precision.
    """

    rule: Rule
    constants: tuple[tuple[str, Any], ...]
    variables: tuple[str, ...]
    sensitivity: GradientSensitive | None
    constraint: ConvexSet | None
    method: str
    metric: str | None
    state_dtype: torch.dtype | None
    backend: str

    def options(self, values: Iterable[Value]) -> Options:
        return Options(**dict(self.constants), **dict(zip(self.variables, values, strict=True)))

    @cached_property
    def slots(self) -> dict[str, Slot]:
        return _SLOTS | self.rule.slots

    def dtype_of(self, slot: str) -> torch.dtype | None:
        """Return the small type that a slot is stored as, if any."""
        if slot == "owed" and self.state_dtype and not isinstance(self.constraint, Box):
            # At a ball's edge, what is owed is longer than the weights, and stays so for thousands
            # of steps. Rounding it to int8 on each would bury the moves.
            return torch.bfloat16
        return self.state_dtype

    @cached_property
    def unconstrained(self) -> Self:
        return replace(self, constraint=None)

    def for_tensor(self, weight: Tensor) -> Self:
        """Return this recipe, less its constraint if that does not apply to `weight`."""
        return self if not self.constraint or self.constraint.covers(weight) else self.unconstrained
