"""The box: the one set that bounds each weight on its own."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from wolfling.ranges import POSITIVE, Range, check_choice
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
        grows: In an optimizer, let each weight's bound be at least double that weight. The box
            then limits the size of a step, but not where the weights end up.

    Examples:
        >>> wf.Box(radius=1).project(torch.tensor([0.5, -3.0]))
        tensor([ 0.5000, -1.0000])
    """

    weighted_projection: ClassVar[bool] = True
    per_weight: ClassVar[bool] = True
    radius: float | None = None
    scale: float = 10
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    grows: bool = False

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
        if check_choice("Box's grows", self.grows, (False, True)) and not self.has_radius:
            raise ValueError("a Box with low= or high= cannot grow")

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

    def fill(self, x: Tensor) -> float:
        low, high = self.bounds()
        room, half = float(torch.minimum(x - low, high - x).min()), (high - low) / 2
        return 1 - room / half if 0 < room < half else float(room <= 0)

    def fit(self, x: Tensor) -> Self:
        if not self.has_radius:
            return self
        radius = self.radius or self.scale * max(float(x.abs().max()), typical_bound(x))
        return self.with_radius(self.with_radius(radius).inner_bounds(x.dtype)[1])

    def bring_inside(self, x: Tensor) -> Tensor:
        return x if self.grows else self.project(x)

    def extent(self, x: Tensor) -> tuple[Self, float]:
        box = self
        if self.grows:
            box = self.with_radius(max(self.absolute_radius(), 2 * float(x.abs().max())))
        low, high = box.bounds()
        return box, (high - low) / 2
