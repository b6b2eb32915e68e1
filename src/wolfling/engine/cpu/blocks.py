"""An int8 block's scale depends on all of its values, which stay on the stack until then."""

import math
from collections.abc import Callable

from llvmlite import ir

from wolfling.engine.cpu.tables import LANES
from wolfling.engine.formats import BLOCK
from wolfling.jit.function import Function
from wolfling.jit.values import I1, Value, fold, maximum, where


class BlockBuffer:
    """The new values of one block of the state. Offsets count from the start of the block.

    Args:
        magnitude: Gives what a value counts for in the block's peak.

    Attributes:
        has_changed: Whether they differ from the old ones, if the caller keeps track of that.
    """

    def __init__(self, f: Function, kind: ir.Type, magnitude: Callable[[Value], Value]) -> None:
        self.f, self.kind, self.magnitude = f, kind, magnitude
        self.values, self.peaks = f.array(kind.element, BLOCK), f.variable(0, kind)
        self.has_changed = f.variable(False, I1)

    def put(self, value: Value, offset: Value, mask: Value | None) -> None:
        self.f.put(value, self.values, offset)
        self._raise_peaks(self.magnitude(value), mask)

    def get(self, offset: Value) -> Value:
        return self.f.get(self.values, self.kind, offset)

    def peak(self, length: Value) -> Value:
        """Return the largest finite magnitude. Only if one is infinite is the block read again."""

        def raise_to_finite(offset: Value, mask: Value | None) -> None:
            magnitude = self.magnitude(self.get(offset))
            self._raise_peaks(where(magnitude < math.inf, magnitude, 0), mask)

        peak = self.f.variable(self._largest_lane())
        with self.f.if_then(peak.value == math.inf, likely=False):
            self.peaks.value = 0
            self.f.each_vector(0, length, LANES, raise_to_finite)
            peak.value = self._largest_lane()
        return peak.value

    def _raise_peaks(self, magnitude: Value, mask: Value | None) -> None:
        magnitude = magnitude if mask is None else where(mask, magnitude, 0)
        self.peaks.value = maximum(self.peaks.value, magnitude)

    def _largest_lane(self) -> Value:
        return fold(lambda low, high: [maximum(*low, *high)], [self.peaks.value])[0]
