"""The one-dimensional search that projections come down to."""

from collections.abc import Callable


def find_root(function: Callable[[float], float], low: float, high: float) -> float:
    """Return where a monotone function crosses zero between `low` and `high`.

    This is regula falsi with the Illinois rule, and a bisection every fourth turn so that flat
    stretches cannot hold it up. SciPy's solvers would do, but not as a dependency of the core.
    """
    old, new = low, high
    at_old, at_new = function(old), function(new)
    if (at_old > 0) == (at_new > 0):  # Rounding has moved a root that lay at one end.
        return min((abs(at_old), old), (abs(at_new), new))[1]
    for turn in range(400):
        if at_new == 0 or abs(new - old) <= 1e-14 * abs(new):
            break
        part = 0.5 if turn % 4 == 3 else at_new / (at_new - at_old)
        point = new + part * (old - new)
        value = function(point)
        if (value > 0) == (at_new > 0):
            at_old /= 2
        else:
            old, at_old = new, at_new
        new, at_new = point, value
    return new
