"""Split a level among the maps, so that one more zero would cost the same in each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from wolfling.compress.reconstruction.admm import Admm, Units, refine
from wolfling.compress.reconstruction.least_squares import LeastSquares

_DENSITIES = np.array([1, 0.8, 0.6, 0.45, 0.32, 0.22, 0.14, 0.08, 0.04, 0.015, 0.004])
_OUTPUTS = 64
_ROUNDS = 3
_PENALTY = 0.5

_TRUST = 0.5
"""The power to which a map's sensitivity is raised.

The estimate takes the rows' errors to be independent, and knows nothing of what later maps repair.
Half way between it and none does better than either.
"""


class Curve(NamedTuple):
    """What removing one more unit costs, as a map gets sparser.

    Attributes:
        units: How many of the map's units are not zero.
        log_prices: The cost's logarithm between each two of `_DENSITIES`. It never falls.
    """

    units: int
    log_prices: NDArray[np.float64]

    def kept(self, log_price: float) -> float:
        """Return how many units are worth more than this price."""
        first, last = self.log_prices[[0, -1]]
        densities = (_DENSITIES[1:] + _DENSITIES[:-1]) / 2
        if log_price < first:  # The smallest weights are evenly spread, and cost their square.
            return self.units * (1 - (1 - densities[0]) * np.exp((log_price - first) / 2))
        if log_price > last:
            return self.units * densities[-1] * np.exp(last - log_price)
        return self.units * np.exp(np.interp(log_price, self.log_prices, np.log(densities)))


def measure_curve(problem: LeastSquares, units: Units) -> Curve:
    """Prune a few of the outputs to each density in turn, and let them stand for all."""
    dense, gram = problem.dense, problem.gram
    norms = dense.square().sum(2)
    chosen = min(_OUTPUTS, norms.shape[1])
    ranks = ((torch.arange(chosen) + 0.5) * norms.shape[1] / chosen).long()
    some = dense.take_along_dim(norms.argsort(dim=1, stable=True)[:, ranks, None], 1)
    target = some @ gram
    admm = Admm(gram, some, None, units, _PENALTY)
    total, own = units.count_nonzero(dense), units.count_nonzero(some)
    errors = [0.0]
    for density in _DENSITIES[1:]:
        for _ in range(_ROUNDS):
            sparse, mask = admm.round(round(density * own))
        change = refine(gram, target, sparse, mask, steps=2) - some
        errors.append(float((change @ gram * change).sum()))

    # A quadratic understates the harm of losing most of a map's signal. A logarithm does not.
    signal = max(float((target * some).sum()), 1e-30)
    costs = -np.log1p(-np.minimum(np.array(errors) / signal, 1 - _DENSITIES))
    scale = signal * float(norms.sum() / some.square().sum().clamp(min=1e-30))
    prices = (scale / max(1, total)) ** _TRUST * np.diff(costs) / -np.diff(_DENSITIES)
    log_prices = np.maximum.accumulate(np.log(np.maximum(prices, 1e-300)))
    return Curve(total, log_prices + 1e-3 * np.arange(len(prices)))


def split(curves: Sequence[Curve], total: int) -> list[int]:
    """Return how many units each map keeps, with exactly this sum."""
    low, high = -800.0, 200.0
    for _ in range(60):
        middle = (low + high) / 2
        if sum(curve.kept(middle) for curve in curves) > total:
            low = middle
        else:
            high = middle
    exact = np.array([curve.kept(high) for curve in curves])
    counts = np.floor(exact).astype(int)
    is_full = counts >= [curve.units for curve in curves]
    counts[np.argsort(counts - exact + is_full, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()
