"""What every method can do, which is also the method that adds the move and no more."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from wolfling.ops import Value
from wolfling.rules.base import Move, Options, Slot, State

Phase: TypeAlias = Callable[[Any, State, Options], dict[str, Value] | None]
"""One phase's work on one tensor, given its `StepSpec`. It may output some sums or a list."""

Start: TypeAlias = tuple[Tensor, dict[str, float]]
"""The unsharded weights that a tensor starts from, and what to fill its slots and metadata with."""


@dataclass(frozen=True)
class Method:
    """Applies a move. This one is free: it adds the move to the weights."""

    # What it declares

    @property
    def name(self) -> str:
        """What error messages call it, if it needs each tensor in its own shape."""
        return ""

    @property
    def slots(self) -> dict[str, Slot]:
        """The state that it may use."""
        return {}

    @property
    def metadata(self) -> tuple[str, ...]:
        """The plain integers that it keeps in the state, each 0 at first."""
        return ()

    @property
    def step_sizes(self) -> Literal["weight", "tensor"] | None:
        """See `State.step_sizes`."""
        return None

    @property
    def later_phases(self) -> tuple[Phase, ...]:
        """What its coordinator runs after the update, also on a tensor without a gradient.

        If there are any, one of them writes the weights and takes them into their average.
        """
        return ()

    @property
    def remembers_weights(self) -> bool:
        """Whether its state is right only for the weights that the last step left."""
        return False

    @property
    def fallback(self) -> "Method":
        """The method of the tensors that this one does not cover."""
        return FREE

    def covers(self, weight: Tensor) -> bool:
        return True

    def for_tensor(self, weight: Tensor) -> "Method":
        """Return the method that a tensor takes: this one, if it covers the tensor."""
        return self if self.covers(weight) else self.fallback.for_tensor(weight)

    # Its part in the update, which is traced

    def gradient(self, g: Value, s: State) -> Value:
        """The gradient that the rule is to see."""
        return g

    def position(self, s: State) -> Value:
        """The point that weight decay acts on."""
        return s["weight"]

    def amplify(self, delta: Value, s: State) -> Value:
        """Scale the rule's move, before weight decay joins it."""
        return delta

    def apply(self, move: Move, s: State) -> None:
        s["weight"] = s["weight"] + move.delta

    # How a tensor starts

    def needs_fit(self, state: Mapping[str, Any], dtype: torch.dtype) -> bool:
        """Tell whether `fit` must come before this tensor's next move."""
        return False

    def fit(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        return weight, {}

    def restart(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        """Go on from weights that were reloaded, if it `remembers_weights`."""
        return weight, {}


FREE = Method()
