"""What the methods that keep a tensor in a convex set share: fitting the set, and its radius."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from wolfling.methods.base import Method, Start
from wolfling.ops import Value, clamp, maximum, number
from wolfling.rules.base import SCALAR, Move, Slot, State
from wolfling.sets import Box, ConvexSet

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Constrained(Method):
    """A method that keeps each tensor in a set.

    Attributes:
        text: The set as its group holds it. A tensor's `fitted_to` is a checksum of this text,
            not of the set, so a checkpoint stays fitted when the set's class gains a field.
        metric: `"adaptive"` or `"euclidean"`.
    """

    constraint: ConvexSet
    text: str
    metric: str

    @property
    def slots(self) -> dict[str, Slot]:
        return dict.fromkeys(("radius", "next_radius", "last_radius", "taper"), SCALAR)

    @property
    def metadata(self) -> tuple[str, ...]:
        return ("fitted_to",)

    @property
    def name(self) -> str:
        return type(self.constraint).__name__

    def covers(self, weight: Tensor) -> bool:
        return self.constraint.covers(weight)

    def needs_fit(self, state: Mapping[str, Any], dtype: torch.dtype) -> bool:
        return state["fitted_to"] != self.checksums[dtype]

    def fit(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        """Fit the set and bring the weights inside it. What that removes is dropped."""
        constraint = self.constraint
        values: dict[str, float] = {"fitted_to": self.checksums[weight.dtype]}
        if not constraint.per_weight:  # A box rounds its bounds to the weights' own dtype.
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        if state["fitted_to"] not in self.checksums.values():
            values["owed"] = 0
        elif not constraint.per_weight:  # Only the weights' dtype has changed.
            return weight, values
        elif "radius" in state:
            constraint = constraint.with_radius(float(state["radius"]))
        fitted = constraint.fit(weight)
        if steps := constraint.ramp_steps:
            last = fitted.absolute_radius()
            first = last * max(1.0, fitted.fill(weight))
            taper = (last / first) ** (1 / steps)
            ramp = {"radius": first, "next_radius": first, "last_radius": last, "taper": taper}
            return weight, values | ramp
        return fitted.bring_inside(weight), values | {"radius": fitted.radius or 0}

    def restart(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        """Keep the set as it was fitted, and owe nothing. A ramp widens to hold the weights."""
        constraint, values = self.constraint, {"owed": 0.0}
        if not constraint.per_weight:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        if "radius" not in state or not getattr(constraint, "has_radius", True):
            return constraint.bring_inside(weight), values
        fitted = constraint.with_radius(radius := float(state["radius"]))
        if not constraint.ramp_steps:
            return fitted.bring_inside(weight), values
        radius *= max(1.0, fitted.fill(weight))
        return weight, values | {"radius": radius, "next_radius": radius}

    @cached_property
    def checksums(self) -> dict[torch.dtype, int]:
        return {dtype: zlib.crc32(f"{self.text} {dtype}".encode()) for dtype in _DTYPES}

    def preconditioner(self, move: Move) -> Value | None:
        return None if self.metric == "euclidean" else move.preconditioner

    def tighten(self, s: State) -> tuple[Value, Value | None]:
        """Return this step's radius and, if it ramps down, its ratio to the last step's."""
        if not self.constraint.ramp_steps:
            return s["radius"], None
        before, s["radius"] = s["radius"], s["next_radius"]
        s["next_radius"] = maximum(s["taper"] * s["radius"], s["last_radius"])
        return s["radius"], s["radius"] / before

    def bounds(self, s: State, needs_corners: bool = False) -> tuple[Value, Value]:
        """Return the two bounds of a set that is `per_weight`."""
        box, x = self.constraint, s["weight"]
        assert isinstance(box, Box)
        if box.has_radius:
            radius = maximum(s["radius"], 2 * abs(x)) if box.grows else s["radius"]
            return -radius, radius
        if needs_corners and not all(map(math.isfinite, box.bounds())):
            raise ValueError(
                f"this optimizer steps towards a corner, so {box} needs two finite bounds"
            )
        low, high = box.inner_bounds(s.dtype)
        return number(low, x), number(high, x)


def clamp_weights(s: State, x: Value, low: Value, high: Value) -> None:
    # The last term is NaN where the gradient is not finite, which the clamp must not hide.
    s["weight"] = clamp(x, low, high) + 0.0 * s["grad"]
