"""Finds the k-th largest of many scores exactly, without sorting or storing them.

A sample of the scores gives a narrow range that should hold it. One read of them all then counts
those above the range and lists the few inside it. If the range misses, or holds too many, the next
read tries a better one.

The sample is always at the same places, so its error changes little from step to step, and the last
step's is corrected for. Ranges are in float32 bit patterns, which rise with the number.
"""

import math

import numpy as np
from numpy.typing import NDArray

from wolfling.ops.barriers import SAMPLE_PERIOD

_INFINITY = 0x7F800000


class Search:
    """The search for one threshold among `total` scores.

    Attributes:
        span: How many scores of each period it wants sampled.
        capacity: The most scores that it wants listed.
        is_zero: Whether the threshold is 0, as all are kept or fewer than k are above 0.
    """

    def __init__(self, total: int) -> None:
        self.total, self.span = total, max(16, math.ceil(SAMPLE_PERIOD / (2 * total ** (1 / 3))))
        self._bias, self._error = 0.0, total ** (1 / 3) / 4  # In ranks of the sample.
        self._is_first = True

    def begin(self, k: int, sample: NDArray[np.float64]) -> None:
        """Start to look for the k-th largest score."""
        self.k, self.is_zero, self.capacity = k, k >= self.total, max(8192, self.total // 64)
        self._floor, self._ceiling, self._crowd = 1, _INFINITY, 0
        self._sample = np.sort(np.fmin(sample.astype(np.float32), np.inf).view(np.int32))
        self._rank = len(sample) * (1 - k / self.total) + self._bias
        ends = np.concatenate([[1], self._sample, [_INFINITY]]).clip(1)
        reach = 2 * self._error + 2
        ranks = math.floor(self._rank - reach), math.ceil(self._rank + reach) + 1
        self._low, self._high = ends.take(ranks, mode="clip").tolist()

    def bounds(self) -> tuple[float, float]:
        """The range to read with. It is empty once there is nothing left to find."""
        if self.is_zero:
            return np.inf, 0.0
        low, high = np.array([self._low, self._high], np.int32).view(np.float32).tolist()
        return low, high

    def observe(self, above: int, inside: int) -> bool:
        """Take the counts of a read, and tell whether its list holds the threshold."""
        if self.is_zero:
            return True
        width = self._high - self._low + 1
        if above >= self.k:
            self._floor = self._high + 1
            self._aim(self._floor, self._reach(above - self.k + 1, inside, width))
        elif above + inside < self.k:
            self._ceiling = self._low - 1
            self._aim(self._ceiling, self._reach(self.k - above - inside, inside, width))
        elif inside <= self.capacity:
            return True
        elif width == 1:  # They all tie.
            self.capacity = inside
        else:
            self._floor, self._ceiling = self._low, self._high
            self._narrow((self.k - above - 0.5) / inside, is_stuck=inside == self._crowd)
            self._crowd = inside
        self.is_zero = self._floor > self._ceiling
        return self.is_zero

    def remember(self, threshold: float) -> None:
        """Learn how far off the sample was."""
        surprise = self._sample.searchsorted(np.float32(threshold).view(np.int32)) - self._rank
        self._bias += surprise
        self._error = max(0.0 if self._is_first else abs(surprise), 0.8 * self._error)
        self._is_first = False

    def _narrow(self, depth: float, is_stuck: bool) -> None:
        """Aim within a crowded range, where the threshold lies at some depth from the top."""
        width = self._high - self._low
        known = self._sample[(self._sample >= self._low) & (self._sample <= self._high)]
        guess = known[int((1 - depth) * len(known))] if len(known) else 0
        if np.count_nonzero(known == guess) > 1:  # Many scores tie there.
            self._aim(int(guess), 0)
        elif is_stuck:
            self._low += (width + 1) // 2
        else:
            self._aim(self._high - depth * width, width // 16)

    def _reach(self, missing: int, inside: int, width: int) -> float:
        """How far to look next: twice as far as the scores' density suggests, within reason."""
        return width * min(max(2 * missing / (inside + 1), 2), 64)

    def _aim(self, centre: float, reach: float) -> None:
        centre = min(max(round(centre), self._floor), self._ceiling)
        self._low = max(self._floor, centre - int(reach))
        self._high = min(self._ceiling, centre + int(reach))
