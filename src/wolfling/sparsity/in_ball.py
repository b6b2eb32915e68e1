"""`Sparsity` under an optimizer that takes the classic Frank-Wolfe step in a spectral ball.

The ball steers the dense point that the sparse weights are chosen from. Its step on that point is a
change like any rule's, which the sparse method then takes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from wolfling.methods.base import Method, Phase, Start
from wolfling.methods.frank_wolfe import FrankWolfe
from wolfling.ops import Value
from wolfling.rules.base import Move, Slot, State


def conflict(constraint: str) -> ValueError:
    return ValueError(
        f"Sparsity and constraint={constraint} both decide where the weights go: give a group one "
        "or the other"
    )


@dataclass(frozen=True)
class SparseInBall(Method):
    """A sparse method whose moves come from a ball. What it does not cover has the ball alone."""

    sparse: Method
    ball: FrankWolfe

    @property
    def name(self) -> str:
        return self.sparse.name

    @property
    def slots(self) -> dict[str, Slot]:
        return self.ball.slots | self.sparse.slots

    @property
    def metadata(self) -> tuple[str, ...]:
        return self.sparse.metadata

    @property
    def step_sizes(self) -> Literal["weight", "tensor"] | None:
        return self.ball.step_sizes

    @property
    def later_phases(self) -> tuple[Phase, ...]:
        return self.sparse.later_phases

    @property
    def remembers_weights(self) -> bool:
        return self.sparse.remembers_weights

    @property
    def fallback(self) -> Method:
        return self.ball

    def for_tensor(self, weight: Tensor) -> Method:
        if not self.sparse.covers(weight):
            return self.ball.for_tensor(weight)
        return self if self.ball.covers(weight) else self.sparse

    def position(self, s: State) -> Value:
        return self.sparse.position(s)

    def apply(self, move: Move, s: State) -> None:
        if not move.step_size:  # The ball would owe a move of its own.
            raise conflict(self.ball.name)
        change = self.ball.classic_change(self.position(s), move, s)
        self.sparse.apply(Move(self.sparse.amplify(change, s)), s)

    def needs_fit(self, state: Mapping[str, Any], dtype: torch.dtype) -> bool:
        return self.sparse.needs_fit(state, dtype) or not float(state["radius"])

    def fit(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        """A tensor that has trained in its ball keeps that radius."""
        radii: dict[str, float] = {}
        if not float(state["radius"]):
            weight, radii = self.ball.fit(weight, {"fitted_to": 0})
        weight, values = self.sparse.fit(weight, state)
        return weight, radii | values

    def restart(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        return self.sparse.restart(weight, state)
