"""The balls of the Lp norms, and the simplex."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from wolfling import ops
from wolfling.ops import Value
from wolfling.ranges import POSITIVE, Range
from wolfling.sets.base import (
    Ball,
    FusedOracle,
    l2_size,
    tolerance,
    typical_bound,
    unit_length,
    wide,
)
from wolfling.sets.registry import register_set
from wolfling.sets.roots import find_root


@register_set("L1Ball")
@dataclass(frozen=True, kw_only=True)
class L1Ball(FusedOracle, Ball):
    """The tensors with `Σ|x| ≤ radius`. It encourages sparse vectors.

    One vertex changes one weight, so Frank-Wolfe steps train a network poorly here. Use
    `method="project"`, or [`KSupport`][wolfling.KSupport].

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`.

    Examples:
        >>> wf.L1Ball(radius=2).lmo(torch.tensor([1.0, -3.0]))
        tensor([0., 2.])
    """

    weighted_projection: ClassVar[bool] = True
    scale: float = 3

    def norm(self, x: Tensor) -> Tensor:
        return wide(x).abs().sum()

    def size(self, x: Tensor) -> float:
        return lp_size(self, x, 1)

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        largest, ties = ops.peak(abs(direction))
        return ops.where(abs(direction) == largest, unit_length(-direction, largest * ties), 0.0)

    def project(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        if self.norm(x) <= self.absolute_radius():
            return x.clone()
        return onto_simplex(x.abs(), self.absolute_radius(), weights).copysign(x)


@register_set("L2Ball")
@dataclass(frozen=True, kw_only=True)
class L2Ball(FusedOracle, Ball):
    """The tensors with `√Σx² ≤ radius`. It bounds a tensor's length, as weight decay does.

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`.

    Examples:
        >>> wf.L2Ball(radius=1).project(torch.tensor([3.0, 4.0]))
        tensor([0.6000, 0.8000])
    """

    weighted_projection: ClassVar[bool] = True

    def norm(self, x: Tensor) -> Tensor:
        return ops.norm(wide(x))

    def size(self, x: Tensor) -> float:
        return l2_size(x)

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        return unit_length(-direction, ops.norm(direction))

    def project(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        radius, length = self.absolute_radius(), float(self.norm(x))
        if weights is None or length <= radius:
            return x * (radius / max(length, radius))
        stiffness = wide(weights)
        pulled = stiffness * x

        def excess(price: float) -> float:  # In reciprocals, this is almost a straight line.
            return 1 / radius - 1 / float((pulled / (stiffness + price)).norm())

        price = find_root(excess, 0, float(pulled.norm()) / radius)
        return (pulled / (stiffness + price)).to(x.dtype)


@register_set("LpBall")
@dataclass(frozen=True)
class LpBall(FusedOracle, Ball):
    """The tensors with `(Σ|x|^p)^(1/p) ≤ radius`.

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`.

    Args:
        p: Above 1 and finite. `L1Ball` and `Box` are the two ends.

    Examples:
        >>> wf.LpBall(3, radius=1).contains(torch.tensor([0.75, 0.75]))
        True
    """

    p: float

    def __post_init__(self) -> None:
        super().__post_init__()
        Range(1, ends="()").check_field(self, "p")

    def norm(self, x: Tensor) -> Tensor:
        return lp_norm(x, self.p)

    def size(self, x: Tensor) -> float:
        return lp_size(self, x, self.p)

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        # Dividing keeps the peak at exactly 1, which a high power needs.
        relative = ops.ratio(abs(direction), ops.peak(abs(direction))[0])
        magnitudes = ops.call_torch(lambda base: base ** (1 / (self.p - 1)), relative)
        length = ops.dot(magnitudes, relative) ** ops.number(1 / self.p, direction)
        return ops.sign(-direction) * unit_length(magnitudes, length)

    def project(self, x: Tensor) -> Tensor:
        radius, power = self.absolute_radius(), self.p - 1
        if self.norm(x) <= radius:
            return x.clone()
        target = (wide(x).abs() / radius).clamp(min=1e-37)
        log_target = target.log()

        def shrunk(price: float) -> Tensor:
            """Solve `z + price·z^power = target` by Newton's method in log z, which is convex."""
            if price == 0:
                return target
            log_z = torch.minimum(log_target, (log_target - math.log(price)) / power)
            for _ in range(50):
                total = torch.logaddexp(log_z, math.log(price) + power * log_z)
                step = (total - log_target) / (power + (1 - power) * (log_z - total).exp())
                log_z -= step
                if step.abs().max() < 1e-9:
                    break
            return log_z.exp()

        dual_norm = float(lp_norm(target, self.p / power))
        price = find_root(lambda price: float(self.norm(shrunk(price))) - 1, 0, dual_norm)
        return (radius * shrunk(price) * x.sign()).to(x.dtype)


@register_set("Simplex")
@dataclass(frozen=True)
class Simplex(FusedOracle):
    """The tensors with `x ≥ 0` and `Σx = radius`, such as probabilities.

    Args:
        radius: The sum of the weights.

    Examples:
        >>> wf.Simplex().project(torch.tensor([1.0, 0.5, -1.0]))
        tensor([0.7500, 0.2500, 0.0000])
    """

    weighted_projection: ClassVar[bool] = True
    radius: float = 1

    def __post_init__(self) -> None:
        POSITIVE.check_field(self, "radius")

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        largest, ties = ops.peak(-direction)
        return unit_length(1 + ops.sign(-direction - largest), ties)

    def project(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return onto_simplex(x, self.radius, weights)

    def contains(self, x: Tensor) -> bool:
        return bool(x.min() >= 0) and abs(self.fill(x) - 1) <= tolerance(x.dtype)

    def fill(self, x: Tensor) -> float:
        return float(wide(x).sum()) / self.radius


def lp_norm(x: Tensor, p: float) -> Tensor:
    largest = x.abs().max()
    return largest * torch.linalg.vector_norm(ops.ratio(wide(x), largest), p)


def lp_size(ball: Ball, x: Tensor, p: float) -> float:
    return max(float(ball.norm(x)), typical_bound(x) * (x.numel() / (p + 1)) ** (1 / p))


def onto_simplex(x: Tensor, total: float, weights: Tensor | None) -> Tensor:
    """Project by Michelot's method: drop the entries that go negative until none does."""
    point = wide(x)
    give = torch.ones_like(point) if weights is None else 1 / wide(weights)
    values, gives = point.flatten(), give.flatten()
    while True:
        price = (values.sum() - total) / gives.sum()
        positive = values > price * gives
        if positive.all() or not positive.any():
            return (point - price * give).clamp(min=0).to(x.dtype)
        values, gives = values[positive], gives[positive]
