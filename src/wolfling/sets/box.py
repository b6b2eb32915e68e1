"""The box: the one set that bounds each weight on its own."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from wolfling.ranges import POSITIVE, Range
from wolfling.sets.base import ConvexSet, typical_bound
from wolfling.sets.registry import register_set


@register_set("Box")
@dataclass(frozen=True)
class Box(ConvexSet):
    """Every weight between two bounds: a fixed range, as quantisation needs.

    Args:
        radius: Keep each weight within ±radius.
        scale: Without other bounds, each tensor's radius is `scale` times its largest magnitude at
            its first step.
        low: A lower bound, in place of `radius`. If only `high` is given, there is none.
        high: An upper bound, in the same way.
    """

    weighted_projection: ClassVar[bool] = True
    radius: float | None = None
    scale: float = 10
    _: KW_ONLY
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        POSITIVE.check_field(self, "scale")
        if self.low is not None:
            Range(-math.inf).check_field(self, "low")
        if self.high is not None:
            Range(-math.inf if self.low is None else self.low, ends="(]").check_field(self, "high")
        if self.radius is not None:
            POSITIVE.check_field(self, "radius")
            if not self.has_radius:
                raise ValueError("Box takes either radius= or low= and high=, not both")

    @property
    def has_radius(self) -> bool:
        return self.low is None and self.high is None

    def bounds(self) -> tuple[float, float]:
        if self.has_radius:
            return -self.absolute_radius(), self.absolute_radius()
        return (
            -math.inf if self.low is None else self.low,
            math.inf if self.high is None else self.high,
        )

    def inner_bounds(self, dtype: torch.dtype) -> tuple[float, float]:
        """The bounds, each moved inward to the nearest value that `dtype` can hold."""
        exact = torch.tensor(self.bounds(), dtype=torch.float64, device="cpu")
        inward = exact.new_tensor([math.inf, -math.inf]).to(dtype)
        rounded = exact.to(dtype)
        outside = rounded != rounded.double().clamp(*exact)
        low, high = torch.where(outside, rounded.nextafter(inward), rounded).tolist()
        if low > high:
            raise ValueError(f"{self} holds no value of {dtype}")
        return low, high

    def lmo(self, direction: Tensor) -> Tensor:
        low, high = self.inner_bounds(direction.dtype)
        undecided = self.project(torch.zeros_like(direction))
        return torch.where(direction > 0, low, torch.where(direction < 0, high, undecided))

    def project(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return x.clamp(*self.inner_bounds(x.dtype))

    def contains(self, x: Tensor) -> bool:
        return torch.equal(self.project(x), x)

    def enter(self, x: Tensor) -> tuple[Tensor, dict[str, float]]:
        if not self.has_radius:
            return self.project(x), {}
        radius = self.radius or self.scale * max(float(x.abs().max()), typical_bound(x))
        box = self.with_radius(radius)
        return box.project(x), {"radius": box.inner_bounds(x.dtype)[1]}
