"""Learning-rate schedules: the factor on `lr` once `step` of `total` steps are done."""

from collections.abc import Callable

Schedule = Callable[[int, int], float]


def constant(step: int, total: int) -> float:
    """Keep the rate as given."""
    return 1.0


def linear(step: int, total: int) -> float:
    """Fall in a straight line to zero."""
    return 1 - step / total


def inverse_sqrt(step: int, total: int) -> float:
    """Give `lr/√t`, the rate that regret bounds assume."""
    return (step + 1) ** -0.5


def drops(*fractions: float) -> Schedule:
    """Divide the rate by 10 at each of these fractions of the run."""
    return lambda step, total: 0.1 ** sum(step >= f * total for f in fractions)
