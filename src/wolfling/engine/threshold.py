"""Finds the k-th largest of many scores exactly, without sorting or storing them.

One read of the scores counts those above a range, and lists the few inside it. The threshold moves
little from step to step, so a range around its next likely value nearly always holds it. If that
misses, or holds too many, the next read tries a better one.

Ranges are in float32 bit patterns, which rise with the number, about as its logarithm does.
"""

import numpy as np

_INFINITY = 0x7F800000
_OCTAVE = 1 << 23


class Search:
    """The search for one threshold, which learns from step to step where to look.

    Attributes:
        capacity: The most scores that it wants listed.
        is_zero: Whether fewer than k scores are above 0.
    """

    def __init__(self) -> None:
        self._last: int | None = None
        self._drift, self._error = 0.0, _OCTAVE / 8

    def begin(self, k: int, total: int) -> None:
        """Start to look for the k-th largest of `total` scores."""
        self.k, self.is_zero = k, k >= total
        self.capacity = min(max(2048, total // 64), 1 << 15)
        self._floor, self._ceiling = 1, _INFINITY
        if self._last is None:
            self._aim(_INFINITY / 2, _INFINITY)
        else:
            self._aim(self._last + self._drift, 2 * self._error + 64)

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
            self._aim(self._floor, 4 * width)
        elif above + inside < self.k:
            self._ceiling = self._low - 1
            self._aim(self._ceiling, 4 * width)
        elif inside <= self.capacity:
            return True
        elif width == 1:  # They all tie.
            self.capacity = inside
        else:
            self._floor, self._ceiling = self._low, self._high
            self._aim(self._high - (self.k - above - 0.5) / inside * (width - 1), width // 16)
        self.is_zero = self._floor > self._ceiling
        return self.is_zero

    def remember(self, threshold: float) -> None:
        bits = int(np.float32(threshold).view(np.int32))
        if self._last is not None:
            surprise = bits - self._last - self._drift
            self._error = max(abs(surprise), 0.9 * self._error)
            self._drift += 0.5 * surprise
        self._last = bits

    def _aim(self, centre: float, reach: float) -> None:
        centre = min(max(round(centre), self._floor), self._ceiling)
        self._low = max(self._floor, centre - int(reach))
        self._high = min(self._ceiling, centre + int(reach))
