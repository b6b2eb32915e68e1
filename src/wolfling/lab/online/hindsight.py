"""The best fixed point in hindsight: a convex function's minimum over a set."""

from collections.abc import Callable

import torch
from torch import Tensor

from wolfling.sets import ConvexSet

Function = Callable[[Tensor], Tensor]


def differentiate(function: Callable[..., Tensor], x: Tensor) -> tuple[float, Tensor]:
    """Return a function's value and gradient."""
    x = x.detach().requires_grad_()
    value = function(x)
    return value.item(), torch.autograd.grad(value, x)[0]


def minimize(
    function: Function, start: Tensor, constraint: ConvexSet
) -> tuple[Tensor, float, float]:
    """Return the best point found, its value, and a bound on how far that is from the minimum."""
    x = _descend(function, start, constraint)
    value, gradient = differentiate(function, x)
    floor = value + _inner(gradient, constraint.lmo(gradient) - x)  # The Frank-Wolfe gap.
    if value - floor > 1e-4 * (1 + abs(value)):  # Descent can stall at a kink.
        x, value, floor = _by_subgradients(function, x, constraint, floor)
    return x, value, max(value - floor, 0.0)


def _descend(function: Function, start: Tensor, constraint: ConvexSet) -> Tensor:
    """Run projected gradient descent, growing the step while it helps and halving it otherwise."""
    x, step = constraint.project(start), 1.0
    value, gradient = differentiate(function, x)
    for _ in range(5_000):
        trial = constraint.project(x - step * gradient)
        trial_value, trial_gradient = differentiate(function, trial)
        if trial_value < value:
            x, value, gradient, step = trial, trial_value, trial_gradient, 1.25 * step
        elif (trial - x).norm() > 1e-10 * (1 + x.norm()):
            step /= 2
        else:
            break
    return x


def _by_subgradients(
    function: Function, x: Tensor, constraint: ConvexSet, floor: float
) -> tuple[Tensor, float, float]:
    """Take steps of shrinking length, uphill too, and keep the best point.

    Each tangent lies under the function, and so does their mean, whose minimum raises the floor.
    """
    least, gradient = differentiate(function, x)
    best, length = x, (constraint.lmo(gradient) - constraint.lmo(-gradient)).norm().item() / 4
    for _ in range(20):
        slope, offset, weight = torch.zeros_like(x), 0.0, 0.0
        for _ in range(200):
            value, gradient = differentiate(function, x)
            if value < least:
                best, least = x, value
            if not (norm := gradient.norm().item()):
                return x, value, value
            slope += gradient / norm
            offset += (value - _inner(gradient, x)) / norm
            weight += 1 / norm
            x = constraint.project(x - length / norm * gradient)
        floor = max(floor, (offset + _inner(slope, constraint.lmo(slope))) / weight)
        length *= 0.6
    return best, least, floor


def _inner(a: Tensor, b: Tensor) -> float:
    return (a * b).sum().item()
