"""How state is declared, and how a step reads and assigns it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from wolfling.ops import Value

COUNTER = "step"
"""The entry of the state that counts a tensor's steps."""


@dataclass(frozen=True)
class Slot:
    """An entry of a tensor's state. It is allocated only if the step uses it.

    Attributes:
        shape: A number for each weight, or one for the tensor. A function from the weights' shape
            to another, or to None, declares a tensor that only `ops.call_torch` sees and updates.
        start: The first value: a number, the name of an option, or `"weight"` for the weights.
        is_square: Whether it is never negative, which tells int8 how to spend its bits.
        least_precision: The narrowest dtype that it may be stored in.
        skip_if_unchanged: Whether most steps leave it as it was, so that it pays to look first.
        is_optional: Whether a checkpoint may lack it, as it does until an option is switched on.
    """

    shape: Literal["weights", "scalar"] | Callable[[torch.Size], tuple[int, ...] | None] = "weights"
    start: float | str = 0.0
    is_square: bool = False
    least_precision: torch.dtype = torch.int8
    skip_if_unchanged: bool = False
    is_optional: bool = False


SIGNED, SQUARE, SCALAR = Slot(), Slot(is_square=True), Slot("scalar")


class State(ABC):
    """One tensor during one step: its `"weight"`, `"grad"` and slots, whatever their storage.

    Attributes:
        dtype: The weights' own. The arithmetic is in float32 or float64.
        count: The number of weights.
        index: Each weight's position in this process's memory, as an integer.
        resolution: The relative spacing of stored values, or 0 at full precision.
        step_sizes: Whether a Frank-Wolfe step has a size for each `"weight"` or for the
            `"tensor"`. It is None if there is no such step.
        rounding_seed: What seeds the rounding of stored values, if not the step's number.
    """

    dtype: torch.dtype
    count: Value
    index: Value
    resolution: float
    step_sizes: Literal["weight", "tensor"] | None
    rounding_seed: Value = None

    @abstractmethod
    def __getitem__(self, name: str) -> Value: ...

    @abstractmethod
    def __setitem__(self, name: str, value: Value) -> None: ...

    @abstractmethod
    def argument(self, name: str) -> Value:
        """Return a number that an earlier phase of the step has worked out for this tensor."""

    @cached_property
    def t(self) -> Value:
        """The number of this step, from 1."""
        self[COUNTER] = t = self[COUNTER] + 1
        return t
