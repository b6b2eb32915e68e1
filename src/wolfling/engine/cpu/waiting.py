"""A block's scale depends on all of its values, so they wait on the stack until it is known."""

import math
from collections.abc import Callable

from llvmlite import ir

from wolfling.engine.formats import BLOCK
from wolfling.jit.arithmetic import Arithmetic
from wolfling.jit.builder import I1, I64, Register


class Waiting:
    """One buffer's block. Places count from the start of the block.

    Attributes:
        changed: Points to whether the block differs from what the buffer holds, if that is noted.
    """

    def __init__(self, emit: Arithmetic, kind: ir.VectorType) -> None:
        self.emit, self.kind = emit, kind
        self.values, self.peaks = emit.variable(kind.element, BLOCK), emit.variable(kind)
        self.changed = emit.variable(I1)

    def clear(self) -> None:
        self.emit.put(self.kind(None), self.peaks)
        self.emit.put(I1(0), self.changed)

    def add(self, value: Register, size: Register, place: Register, mask: Register) -> None:
        self.emit.put(value, self.values, place)
        self._raise_peaks(size, mask)

    def note_change(self, differs: Register) -> None:
        self.emit.put(self.emit.or_(self.emit.get(self.changed, I1), differs), self.changed)

    def at(self, place: Register) -> Register:
        return self.emit.get(self.values, self.kind, place)

    def peak(self, length: Register, size_of: Callable[[Register], Register]) -> Register:
        """Return the largest finite size. Only if one is infinite is the block read again."""
        emit, result = self.emit, self.emit.variable(self.kind.element)

        def fold() -> Register:
            peaks = emit.get(self.peaks, self.kind)
            (peak,) = emit.fold(lambda a, b: [emit.maximum(*a, *b)], [peaks])
            emit.put(peak, result)
            return peak

        def revisit(place: Register, mask: Register) -> None:
            size = size_of(self.at(place))
            self._raise_peaks(emit.where(emit.compare("<", size, math.inf), size, 0), mask)

        with emit.if_then(emit.compare("==", fold(), math.inf), likely=False):
            emit.put(self.kind(None), self.peaks)
            emit.each_vector(I64(0), length, revisit)
            fold()
        return emit.get(result, self.kind.element)

    def _raise_peaks(self, size: Register, mask: Register) -> None:
        emit = self.emit
        size = size if mask is None else emit.where(mask, size, 0)
        emit.put(emit.maximum(emit.get(self.peaks, self.kind), size), self.peaks)
