"""The k largest of many scores, found exactly without sorting them.

This is Floyd and Rivest's selection. A sample of the scores gives a narrow range that should hold
the k-th largest. One pass over them all counts those above the range and lists the few inside it
(`ops.barriers.count_and_list`), and `kth_largest` finishes the search in that list. So the scores
need not be stored, and may lie in many tensors and processes.

Of the scores that tie with the k-th largest, the earliest are kept. `ops.topk_stats` averages
over all the ways to choose among them, so that it does not depend on the tensor's layout.
"""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wolfling.ops.barriers import SAMPLE_PERIOD

_INFINITY = 0x7F800000


class Cut(NamedTuple):
    """Where the k largest end.

    Attributes:
        threshold: The k-th largest.
        room: How many of the values that equal it are among the k.
        tied: How many values equal it.
    """

    threshold: float
    room: int
    tied: int


def kth_largest(values: NDArray[Any], k: int) -> Cut:
    """Find the k-th largest of a flat array. NaN counts as larger than any number."""
    return partition(values.copy(), k)


def partition(values: NDArray[Any], k: int) -> Cut:
    """As `kth_largest`, but in place: it leaves the k largest at the end of the array."""
    rank = len(values) - k
    values.partition(rank)  # Many times faster than torch.kthvalue.
    ties = values == values[rank]
    room, tied = np.count_nonzero(ties[rank:]), np.count_nonzero(ties)
    return Cut(values[rank].item(), int(room), int(tied))


def largest(values: NDArray[Any], k: int) -> NDArray[np.bool_]:
    """Return a mask of exactly the k largest of a flat array, where k may be 0."""
    if k == 0:
        return np.zeros(len(values), np.bool_)
    cut = kth_largest(values, k)
    if math.isnan(cut.threshold):
        return largest(np.isnan(values), k)
    if cut.room == cut.tied:
        return ~(values < cut.threshold)
    mask = ~(values <= cut.threshold)
    mask[np.flatnonzero(values == cut.threshold)[: cut.room]] = True
    return mask


class Search:
    """Narrows down the k-th largest of `total` float32 scores, none of which is negative.

    After `begin`, make a pass with `bounds` and give its counts to `observe`, until that returns
    True. One pass nearly always does. Ranges are held as bit patterns, which rise with the number.

    Attributes:
        span: How many scores of each `SAMPLE_PERIOD` it wants sampled.
        capacity: The most scores that it wants listed.
        is_zero: Whether the threshold is 0, as all are kept or fewer than k are above 0.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.span = max(16, math.ceil(SAMPLE_PERIOD / (2 * total ** (1 / 3))))
        self._bias, self._error = 0.0, 0.0  # In ranks of the sample.
        self._is_first = True

    def begin(self, k: int, sample: NDArray[Any]) -> None:
        """Start to look for the k-th largest score."""
        self.k, self.is_zero = k, k >= self.total
        self._floor, self._ceiling = 1, _INFINITY  # What is certain of the threshold.
        self._crowd = 0  # The scores inside the last range that held too many.
        self._sample = np.minimum(np.asarray(sample, np.float32).view(np.uint32), _INFINITY)
        self._sample.sort()

        size, share = len(sample), min(k / self.total, 1)
        if self._is_first:
            self._error = 1.5 * math.sqrt(size * share * (1 - share))
        self._rank = size * (1 - share) + self._bias
        reach = 2 * self._error + 2
        self._low = self._sampled(math.floor(self._rank - reach) - 1)
        self._high = self._sampled(math.ceil(self._rank + reach))
        likely_inside = self.total * min(2 * reach / max(size, 1), 1 / 32)
        self.capacity = max(8192, self.total // 64, round(2 * likely_inside))

    def bounds(self) -> tuple[float, float]:
        """The range for the next pass. It is empty once there is nothing left to find."""
        if self.is_zero:
            return np.inf, 0.0
        low, high = struct.unpack("2f", struct.pack("2i", self._low, self._high))
        return low, high

    def observe(self, above: int, inside: int) -> bool:
        """Take the counts of a pass, and tell whether its list holds the threshold."""
        if self.is_zero:
            return True
        if above >= self.k:
            self._floor = self._high + 1
            self._aim(self._floor, self._reach(above - self.k + 1, inside))
        elif above + inside < self.k:
            self._ceiling = self._low - 1
            self._aim(self._ceiling, self._reach(self.k - above - inside, inside))
        elif inside <= self.capacity:
            return True
        elif self._low == self._high:  # They all tie.
            self.capacity = inside
        else:
            self._floor, self._ceiling = self._low, self._high
            self._narrow((self.k - above - 0.5) / inside, is_stuck=inside == self._crowd)
            self._crowd = inside
        self.is_zero = self._floor > self._ceiling
        return self.is_zero

    def remember(self, threshold: float) -> None:
        """Learn how far off the sample was, since at fixed indices it errs alike in each step."""
        surprise = self._sample.searchsorted(np.float32(threshold).view(np.uint32)) - self._rank
        self._bias += surprise
        self._error = max(0.0 if self._is_first else abs(surprise), 0.8 * self._error)
        self._is_first = False

    def _sampled(self, rank: int) -> int:
        """The sample's score of some rank. Beyond its ends lie the least and the largest of all."""
        if rank >= len(self._sample):
            return _INFINITY
        return 1 if rank < 0 else max(1, int(self._sample[rank]))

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

    def _reach(self, missing: int, inside: int) -> float:
        """How far to look next: twice as far as the scores' density suggests, within reason."""
        width = self._high - self._low + 1
        return width * min(max(2 * missing / (inside + 1), 2), 64)

    def _aim(self, centre: float, reach: float) -> None:
        centre = min(max(round(centre), self._floor), self._ceiling)
        self._low = max(self._floor, centre - int(reach))
        self._high = min(self._ceiling, centre + int(reach))
