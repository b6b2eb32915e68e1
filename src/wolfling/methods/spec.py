"""Everything about a group that decides what its step computes."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from wolfling.methods import average
from wolfling.methods.base import FREE, Method
from wolfling.rules.base import SCALAR, Rule, Slot
from wolfling.rules.sensitivity import GradientSensitive
from wolfling.rules.state import COUNTER


@dataclass(frozen=True)
class StepSpec:
    """A rule, a factor, a method and the precision of their state.

    Attributes:
        constants: The options that are compiled in: static ones, and numbers that are 0 or None.
        variables: The names of the other options, whose values come with each step.
        state_dtype: float32 means full precision, which for float64 weights is float64.
    """

    rule: Rule
    constants: tuple[tuple[str, Hashable], ...]
    variables: tuple[str, ...]
    sensitivity: GradientSensitive | None = None
    method: Method = FREE
    state_dtype: torch.dtype = torch.float32

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """All the state that a step may use."""
        factor = self.sensitivity.slots if self.sensitivity else {}
        return {COUNTER: SCALAR, **factor, **self.rule.state, **self.method.slots, **average.SLOTS}

    @cached_property
    def clips(self) -> bool:
        return "max_grad_norm" in self.variables

    @cached_property
    def averages(self) -> bool:
        return "ema" in self.variables

    @cached_property
    def free(self) -> Self:
        return replace(self, method=FREE)

    @cached_property
    def _for_vectors(self) -> Self:
        return replace(self, rule=self.rule.for_vectors) if self.rule.for_vectors else self

    def for_tensor(self, weight: Tensor) -> Self:
        """Return this spec with the rule for `weight`, and a method that covers it."""
        spec = self if weight.ndim > 1 else self._for_vectors
        method = self.method.for_tensor(weight)
        if method is self.method:
            return spec
        return spec.free if method is FREE else replace(spec, method=method)
