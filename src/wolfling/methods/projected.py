"""Projection: take the move, then the nearest point of the set."""

from dataclasses import dataclass

from torch import Tensor

from wolfling.methods.constrained import Constrained, clamp_weights
from wolfling.ops import Value, call_torch
from wolfling.rules.base import Move, State
from wolfling.sets import ConvexSet


@dataclass(frozen=True)
class Projected(Constrained):
    """`x ← Π(x + Δ)`, in the norm that the rule's preconditioner weights."""

    def apply(self, move: Move, s: State) -> None:
        constraint, moved = self.constraint, s["weight"] + move.delta
        if constraint.per_weight:
            clamp_weights(s, moved, *self.bounds(s))
            return
        weights = [p for p in [self.preconditioner(move)] if p is not None]
        if type(constraint).project is ConvexSet.project:
            raise ValueError(f"{self.name} has no projection, so it needs method='frank-wolfe'")
        if weights and not constraint.weighted_projection:
            raise ValueError(
                f"{self.name} has only a Euclidean projection, with which an adaptive rule settles "
                "at the wrong point: use method='frank-wolfe', or accept that with "
                "metric='euclidean'"
            )
        s["weight"] = call_torch(self._project, moved, self.tighten(s)[0], *weights)

    def _project(self, x: Tensor, radius: Value, *weights: Tensor) -> Tensor:
        return self.constraint.with_radius(float(radius)).project(x, *weights)
