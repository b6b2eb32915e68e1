"""The coefficients of Newton-Schulz steps."""

import functools
from typing import TypeAlias

import numpy as np

Quintic: TypeAlias = tuple[float, float, float]
"""The `(a, b, c)` of a step that maps each singular value s to `a·s + b·s³ + c·s⁵`."""


@functools.cache
def optimal_steps(low: float, count: int) -> tuple[Quintic, ...]:
    """Return the steps that bring singular values in [low, 1] nearest to 1, and none past it.

    Each is the quintic with the least worst error on what the one before leaves, as in Polar
    Express (Amsel et al. 2025). Each also allows for values that rounding took a little over 1.
    """
    steps = []
    for _ in range(count):
        (a, b, c), error = _best_quintic(low, 1.01)
        steps.append((a / (1 + error), b / (1 + error), c / (1 + error)))
        low = (1 - error) / (1 + error)
    return tuple(steps)


def _best_quintic(low: float, high: float) -> tuple[Quintic, float]:
    """Find the odd quintic nearest to 1 on an interval, and its error, by Remez's exchange."""
    points = np.linspace(low, high, 4)
    for _ in range(20):
        system = np.stack([points, points**3, points**5, [1, -1, 1, -1]], axis=1)
        a, b, c, error = np.linalg.solve(system, np.ones(4)).tolist()
        points[1:3] = np.sort(np.roots([5 * c, 3 * b, a])) ** 0.5
    return (a, b, c), error
