"""What every set, and every ball, can do."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from wolfling import ops
from wolfling.ops import Value
from wolfling.ranges import NON_NEGATIVE, POSITIVE


class ConvexSet(ABC):
    """An immutable description of a convex set, which an optimizer fits to each tensor.

    Attributes:
        metric: The default metric of a step on this set, `"adaptive"` or `"euclidean"`.
        weighted_projection: Whether `project` takes `weights`.
        per_weight: Whether it bounds each weight on its own, as a box does.
    """

    metric: ClassVar[str] = "adaptive"
    weighted_projection: ClassVar[bool] = False
    per_weight: ClassVar[bool] = False
    __dataclass_fields__: ClassVar[dict[str, Any]]
    radius: float | None

    @abstractmethod
    def lmo(self, direction: Tensor) -> Tensor:
        """Return the point of the set whose inner product with `direction` is least."""

    def project(self, x: Tensor) -> Tensor:
        """Return the point of the set that is nearest to `x`."""
        raise NotImplementedError(f"{type(self).__name__} has no projection")

    @abstractmethod
    def contains(self, x: Tensor) -> bool:
        """Tell whether `x` lies in the set, to within the rounding of its dtype."""

    @abstractmethod
    def fill(self, x: Tensor) -> float:
        """Tell how much of the set `x` takes up: 0 at its centre, and 1 at its edge."""

    def fit(self, x: Tensor) -> Self:
        """Return the set that `x` is to be kept in, with `scale` turned into a radius."""
        return self

    def bring_inside(self, x: Tensor) -> Tensor:
        """Return a point of the set near `x`, which need not be the nearest."""
        return self.project(x)

    @property
    def ramp_steps(self) -> int:
        """The steps over which the radius tightens, if `fit` can leave a tensor outside."""
        return 0

    def extent(self, x: Tensor) -> tuple[Self, float]:
        """Return the set that now holds `x`, and half its width."""
        return self, self.absolute_radius()

    def covers(self, x: Tensor) -> bool:
        """Tell whether the set applies to `x`. Other tensors take the unconstrained move."""
        return x.numel() > 0

    def warm_start_shape(self, shape: torch.Size) -> tuple[int, ...] | None:
        """Ask for a tensor, zero at first, that `lmo` takes second and updates in place."""
        return None

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        """`lmo` at radius 1, in a form that can be traced."""
        unit = self.with_radius(1.0)

        def oracle(direction: Tensor, *warm: Tensor | None) -> Tensor:
            return unit.lmo(direction, *(start for start in warm if start is not None))

        return ops.call_torch(oracle, direction, warm)

    def with_radius(self, radius: float) -> Self:
        return replace(self, radius=radius)

    def absolute_radius(self) -> float:
        """Return the radius, which a set used outside an optimizer must have been given."""
        if self.radius is None:
            raise ValueError(
                f"{type(self).__name__} needs radius= here: only an optimizer can turn scale= "
                "into a radius"
            )
        return self.radius


@dataclass(frozen=True, kw_only=True)
class Ball(ConvexSet):
    """The tensors whose norm is at most a radius.

    To add a ball, subclass this, write `lmo` and `norm`, and decorate the class with
    `register_set`. Write `project` too if it is to serve `method="project"`.

    Args:
        radius: An absolute radius, which holds from the first step.
        scale: Without `radius`, each tensor's radius is `scale` times its size at its first step.
        ramp: If `scale` leaves a tensor outside, the radius starts at the tensor's own norm and
            tightens geometrically over this many steps. At 0, the tensor is scaled in at once.

    Examples:
        >>> ball = wf.L2Ball(radius=10)
        >>> isinstance(ball, wf.Ball), ball.norm(torch.tensor([3.0, 4.0])).item()
        (True, 5.0)
    """

    sized_by_norm: ClassVar[bool] = True
    radius: float | None = None
    scale: float = 10
    ramp: int = 100

    def __post_init__(self) -> None:
        if self.radius is not None:
            POSITIVE.check_field(self, "radius")
        POSITIVE.check_field(self, "scale")
        object.__setattr__(self, "ramp", math.ceil(NON_NEGATIVE.check("ramp", self.ramp)))

    @abstractmethod
    def norm(self, x: Tensor) -> Tensor:
        """Return the norm that defines the ball."""

    def contains(self, x: Tensor) -> bool:
        return bool(self.norm(x) <= self.absolute_radius() * (1 + tolerance(x.dtype)))

    def fill(self, x: Tensor) -> float:
        return float(self.norm(x)) / self.absolute_radius()

    def size(self, x: Tensor) -> float:
        """What `scale` multiplies: the norm, but no less than a freshly initialised layer's."""
        generator = torch.Generator().manual_seed(0)
        typical = torch.empty(x.shape).uniform_(-1, 1, generator=generator) * typical_bound(x)
        return max(float(self.norm(x)), float(self.norm(typical.to(x))))

    def fit(self, x: Tensor) -> Self:
        return self if self.radius else self.with_radius(self.scale * self.size(x))

    def bring_inside(self, x: Tensor) -> Tensor:
        fill = self.fill(x)
        return x if fill <= 1 else x * (1 / fill)

    @property
    def ramp_steps(self) -> int:
        may_be_outside = self.radius is None and (self.scale < 1 or not self.sized_by_norm)
        return self.ramp if may_be_outside else 0


class FusedOracle(ConvexSet):
    """A set that writes `unit_lmo`, so that the same code is its `lmo` and part of a fused step."""

    def lmo(self, direction: Tensor, warm: Tensor | None = None) -> Tensor:
        radius = self.absolute_radius()
        scaled = direction.to(torch.promote_types(direction.dtype, torch.float32))
        scaled = ops.ratio(scaled, scaled.abs().max())
        return (radius * self.unit_lmo(scaled, warm)).to(direction.dtype)

    @abstractmethod
    def unit_lmo(self, direction: Value, warm: Value = None) -> Value: ...


def wide(x: Tensor) -> Tensor:
    """Convert to the most precise type that the tensor's device has."""
    return x.float() if x.is_mps else x.double()


def unit_length(x: Value, length: Value) -> Value:
    """Divide `x` by its `length`, or give 0 if that is too small to square in float32."""
    return x * ops.where(length > 1e-17, ops.ratio(1.0, length), 0.0)


def typical_bound(x: Tensor) -> float:
    """The `a` for which torch's layers start with entries uniform in ±a."""
    return 1 / math.sqrt(math.prod(x.shape[1:])) if x.ndim > 1 else 1.0


def l2_size(x: Tensor) -> float:
    """The L2 norm, but no less than a freshly initialised layer's."""
    return max(float(ops.norm(wide(x))), typical_bound(x) * math.sqrt(x.numel() / 3))


def tolerance(dtype: torch.dtype) -> float:
    """How far, relative to the radius, rounding may take a tensor outside a ball."""
    return {torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 5e-2}.get(dtype, 1e-4)
