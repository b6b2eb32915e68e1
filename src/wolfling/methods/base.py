"""What every method can do, which is also the method that adds the move and no more."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from wolfling.ops import Value
from wolfling.rules.base import Move, Options, Slot, State

if TYPE_CHECKING:
    from wolfling.methods.spec import StepSpec

Stage: TypeAlias = Callable[["StepSpec", State, Options], dict[str, Value] | None]
"""One phase's work on one tensor. It may answer with numbers, which add up over shards."""


@dataclass(frozen=True)
class Method:
    """Applies a move. This one is free: it adds the move to the weights.

    Attributes:
        marks: The plain numbers that it keeps in the state, each 0 at first.
        stages: What it runs after the update, on every tensor that it covers.
    """

    marks: ClassVar[tuple[str, ...]] = ()
    stages: ClassVar[tuple[Stage, ...]] = ()

    @property
    def slots(self) -> dict[str, Slot]:
        """The state that it may use."""
        return {}

    @property
    def step_sizes(self) -> Literal["weight", "tensor"] | None:
        """See `State.step_sizes`."""
        return None

    @property
    def name(self) -> str:
        """What error messages call it, if it needs to see each tensor whole."""
        return ""

    def covers(self, weight: Tensor) -> bool:
        """Tell whether it applies to a tensor. The others are free."""
        return True

    def position(self, s: State) -> Value:
        """The point that weight decay acts on."""
        return s["weight"]

    def amplify(self, delta: Value, s: State) -> Value:
        """Scale the rule's move, before weight decay joins it."""
        return delta

    def apply(self, move: Move, s: State) -> None:
        s["weight"] = s["weight"] + move.delta

    def needs_fit(self, state: Mapping[str, Any], dtype: torch.dtype) -> bool:
        """Tell whether `fit` must come before this tensor's next move."""
        return False

    def fit(self, weight: Tensor, state: Mapping[str, Any]) -> tuple[Tensor, dict[str, float]]:
        """Return the whole tensor as it is to start, and what to fill slots and marks with."""
        return weight, {}


FREE = Method()
