"""`ops.topk_stats` in one read of the tensor, where sorting or `torch.topk` takes many.

A sample brackets the threshold (as in Floyd and Rivest's selection). One pass then counts what
lies above the bracket and collects the few entries inside it, among which the search is exact.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from wolfling import ops
from wolfling.engine.cpu.scan import scan

_SMALL = 16_384


def topk_stats(x: Tensor, fraction: float) -> tuple[float, float, int, float]:
    """As `ops.topk_stats`, for a dense tensor on the CPU."""
    values = x.detach().as_strided((x.numel(),), (1,)).numpy()
    if not len(values):
        return 0.0, 0.0, 0, 0.0
    k = ops.count_of(fraction, len(values))
    above, squares, candidates = 0, 0.0, values[:0]
    if len(values) > _SMALL and x.dtype == torch.float32:
        above, squares, candidates = _narrow(values, k)
    if not above < k <= above + len(candidates):
        above, squares, candidates = 0, 0.0, np.abs(values)
    rank = len(candidates) - (k - above)
    candidates.partition(rank)
    threshold, chosen = candidates[rank], candidates[rank:]
    ties = [int(np.count_nonzero(part == threshold)) for part in (chosen, candidates)]
    squares += float(np.square(chosen, dtype=np.float64).sum())
    return float(threshold), ties[0] / max(1, ties[1]), k, squares


def _narrow(values: np.ndarray, k: int) -> tuple[int, float, np.ndarray]:
    """Scan with a bracket that very likely holds the k-th magnitude."""
    sample = np.abs(values.take(_positions(len(values))))
    sample.sort()
    expected = len(sample) * k / len(values)
    margin = 4 * math.sqrt(expected) + 2
    low, high = (round(len(sample) - expected + side * margin) for side in (-1, 1))
    bracket = sample[low] if low > 0 else 0, sample[high] if high < len(sample) else math.inf
    return scan(values, *bracket)


@lru_cache(maxsize=1024)
def _positions(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).integers(count, size=round(count ** (2 / 3) / 3)))
