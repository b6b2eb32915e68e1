"""The Frank-Wolfe step: move towards the vertex of the set that the oracle names."""

from dataclasses import dataclass
from typing import Literal

import torch

from wolfling.methods.constrained import Constrained, clamp_weights
from wolfling.ops import Value, clamp, dot, minimum, norm, ratio, where
from wolfling.rules.base import Move, Slot, State

MOST_OWED = 4
"""The move still owed is at most this many times as long as the vertex."""


@dataclass(frozen=True)
class FrankWolfe(Constrained):
    """Adds the rule's move to a move still owed, and pays that off by a step towards a vertex."""

    @property
    def slots(self) -> dict[str, Slot]:
        if self.constraint.per_weight:  # What is owed stays at 0 until a limit binds.
            return super().slots | {"owed": Slot(skip_if_unchanged=True)}
        # At a ball's edge, what is owed is longer than the weights, and stays so for thousands of
        # steps. Rounding it to int8 on each would bury the moves.
        owed = Slot(least_precision=torch.bfloat16)
        return super().slots | {"owed": owed, "warm_start": Slot(self.constraint.warm_start_shape)}

    @property
    def step_sizes(self) -> Literal["weight", "tensor"]:
        return "weight" if self.constraint.per_weight else "tensor"

    @property
    def remembers_weights(self) -> bool:
        return True

    def apply(self, move: Move, s: State) -> None:
        if move.step_size:
            self._classic_step(move, s)
        elif self.constraint.per_weight:
            self._step_in_box(move, s)
        else:
            self._step_in_ball(move, s)

    def _step_in_box(self, move: Move, s: State) -> None:
        """The step for each weight on its own. With no limit, it is a projection."""
        x, step = s["weight"], move.delta
        low, high = self.bounds(s, needs_corners=not move.safeguards)
        if move.limit is not None:
            owed = s["owed"] + move.delta
            if move.safeguards:
                down, up = low - x, high - x
                owed = clamp(owed, down, up)
                step = clamp(owed, move.limit * down, move.limit * up)
            else:
                step = move.limit * (_corner(owed, x, low, high) - x)
            s["owed"] = owed - step
        clamp_weights(s, x + step, low, high)

    def _step_in_ball(self, move: Move, s: State) -> None:
        preconditioner = self.preconditioner(move)

        def weigh(vector: Value) -> Value:
            return vector if preconditioner is None else preconditioner * vector

        x, owed = s["weight"], s["owed"] + move.delta
        radius, kept = self.tighten(s)
        if kept is not None:  # What the smaller ball cuts off is owed, so large weights return.
            x, owed = kept * x, owed + (1 - kept) * x
        s["owed"] = owed
        descent = weigh(owed)
        vertex = radius * self.constraint.unit_lmo(-descent, s["warm_start"])
        path = vertex - x
        size = 1.0 if move.limit is None else move.limit
        if move.safeguards:
            bound = minimum(ratio(MOST_OWED * norm(vertex), norm(owed)), 1.0)
            best = ratio(bound * dot(descent, path), dot(weigh(path), path))
            size, owed = where(best > 0, minimum(best, size), 0.0), bound * owed
        else:
            size = where(norm(owed) > 0, size, 0.0)
        s["weight"], s["owed"] = x + size * path, owed - size * path

    def _classic_step(self, move: Move, s: State) -> None:
        """Step towards the vertex that the move points at, and owe nothing."""
        x = s["weight"]
        if self.constraint.per_weight:
            low, high = self.bounds(s, needs_corners=True)
            step = _towards(_corner(move.delta, x, low, high), x, move)
            s["weight"] = clamp(x + step, low, high)
        else:
            s["weight"] = x + self.classic_change(x, move, s)

    def classic_change(self, x: Value, move: Move, s: State) -> Value:
        """Return what the classic step adds to a point of a ball."""
        radius, kept = self.tighten(s)
        vertex = radius * self.constraint.unit_lmo(-move.delta, s["warm_start"])
        if kept is None:
            return _towards(vertex, x, move)
        return (kept - 1) * x + _towards(vertex, kept * x, move)


def _towards(vertex: Value, x: Value, move: Move) -> Value:
    assert move.step_size
    length, path = norm(move.delta), vertex - x
    return where(length > 0, move.step_size(length, norm(path)), 0.0) * path


def _corner(descent: Value, x: Value, low: Value, high: Value) -> Value:
    return where(descent > 0, high, where(descent < 0, low, x))
