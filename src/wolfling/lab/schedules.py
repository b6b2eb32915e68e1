"""Learning-rate schedules: the factor on `lr` once `step` of `total` steps are done."""

from collections.abc import Callable

Schedule = Callable[[int, int], float]


def constant(step: int, total: int) -> float:
    """Keep the rate as given."""
    return 1.0


def linear(step: int, total: int) -> float:
    """Fall in a straight line to zero."""
    return 1 - step / total


def warmup_linear(step: int, total: int) -> float:
    """Rise in a straight line over the first 5% of the steps, then fall in one to zero."""
    warmup = max(1, total // 20)
    return min((step + 1) / warmup, (total - step) / max(1, total - warmup))


def inverse_sqrt(step: int, total: int) -> float:
    """Give `lr/√t`, the rate that regret bounds assume."""
    return (step + 1) ** -0.5


def drops(*fractions: float) -> Schedule:
    """Divide the rate by 10 at each of these fractions of the run."""
    return lambda step, total: 0.1 ** sum(step >= f * total for f in fractions)
