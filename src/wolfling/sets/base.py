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
    """

    metric: ClassVar[str] = "adaptive"
    weighted_projection: ClassVar[bool] = False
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
    def enter(self, x: Tensor) -> tuple[Tensor, dict[str, float]]:
        """Fit the set to `x`: return `x` brought inside, and the sizes to keep in its state."""

    def covers(self, x: Tensor) -> bool:
        """Tell whether the set applies to `x`. Other tensors take the unconstrained move."""
        return x.numel() > 0

    def warm_start_shape(self, shape: torch.Size) -> tuple[int, ...] | None:
        """Ask for a tensor, zero at first, that `lmo` takes second and updates in place."""
        return None

    def vertex(self, pull: Value, warm: Value = None) -> Value:
        """The point that `pull` favours most, at radius 1, in a form that can be traced."""
        unit = self.with_radius(1.0)

        def oracle(pull: Tensor, *warm: Tensor | None) -> Tensor:
            return unit.lmo(-pull, *(start for start in warm if start is not None))

        return ops.whole(oracle, pull, warm)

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

    def size(self, x: Tensor) -> float:
        """What `scale` multiplies: the norm, but no less than a freshly initialised layer's."""
        generator = torch.Generator().manual_seed(0)
        typical = torch.empty(x.shape).uniform_(-1, 1, generator=generator) * typical_bound(x)
        return max(float(self.norm(x)), float(self.norm(typical.to(x))))

    @property
    def tightens(self) -> bool:
        """Whether `scale` can leave a tensor outside, and the radius is then to ramp down."""
        return self.radius is None and self.ramp > 0 and (self.scale < 1 or not self.sized_by_norm)

    def enter(self, x: Tensor) -> tuple[Tensor, dict[str, float]]:
        norm = float(self.norm(x))
        radius = self.radius or self.scale * self.size(x)
        if self.tightens:
            start = max(norm, radius)
            taper = (radius / start) ** (1 / self.ramp)
            return x, {"radius": start, "next_radius": start, "last_radius": radius, "taper": taper}
        return (x if norm <= radius else x * (radius / norm)), {"radius": radius}


class VertexOracle(ConvexSet):
    """A set that writes `vertex`, so that the same code is its `lmo` and part of a fused step."""

    def lmo(self, direction: Tensor, warm: Tensor | None = None) -> Tensor:
        radius = self.absolute_radius()
        pull = -direction.to(torch.promote_types(direction.dtype, torch.float32))
        pull = ops.ratio(pull, pull.abs().max())
        return (radius * self.vertex(pull, warm)).to(direction.dtype)

    @abstractmethod
    def vertex(self, pull: Value, warm: Value = None) -> Value: ...


def unit_length(x: Value, length: Value) -> Value:
    """Divide `x` by its `length`, or give 0 if that is too small to square in float32."""
    return x * ops.where(length > 1e-17, ops.ratio(1.0, length), 0.0)


def typical_bound(x: Tensor) -> float:
    """The `a` for which torch's layers start with entries uniform in ±a."""
    return 1 / math.sqrt(math.prod(x.shape[1:])) if x.ndim > 1 else 1.0


def l2_size(x: Tensor) -> float:
    """The L2 norm, but no less than a freshly initialised layer's."""
    return max(float(ops.norm(ops.wide(x))), typical_bound(x) * math.sqrt(x.numel() / 3))


def tolerance(dtype: torch.dtype) -> float:
    """How far, relative to the radius, rounding may take a tensor outside a ball."""
    return {torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 5e-2}.get(dtype, 1e-4)
