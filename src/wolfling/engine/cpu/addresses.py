"""The address of every tensor of a bucket, read afresh for each step."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from wolfling.engine import strides
from wolfling.engine.bucket import Bucket, Mask, is_unchanged
from wolfling.engine.cpu import guard
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.layout import CHUNK, HEADER, Buffers
from wolfling.rules.state import COUNTER

_WEIGHT = len(HEADER)


def buffers_of(entry: Entry, tensors: StepTensors) -> Buffers:
    step = entry.step
    dtypes = {"weight": step.dtype, "grad": step.dtype, **step.buffers}
    if COUNTER in dtypes:
        dtypes[COUNTER] = tensors.states[entry.position][COUNTER].dtype
    return tuple(dtypes.items())


class AddressedBucket(Bucket):
    """A bucket whose kernels find their tensors through an `AddressTable`."""

    needs_weights_layout = True

    def __init__(self, entries: list[Entry], key: Any) -> None:
        super().__init__(entries, key)
        self.table = AddressTable(entries, key[-1])

    @staticmethod
    def key(entry: Entry, tensors: StepTensors) -> Hashable:
        return Bucket.key(entry, tensors), buffers_of(entry, tensors)

    def bind(self, tensors: StepTensors) -> list[Entry]:
        return self.table.bind(tensors)


class AddressTable:
    """A row of `layout.HEADER` and of addresses for each entry. No address outlives its step.

    Attributes:
        has_grad: Which entries have a gradient in this step.
        overlapping: The rows of the entries whose weights share memory.
    """

    def __init__(self, entries: list[Entry], buffers: Buffers) -> None:
        self.entries, self.buffers = entries, buffers
        self.words = np.zeros((len(entries), len(HEADER) + len(buffers)), np.int64)
        self.positions = np.array([entry.position for entry in entries], np.int64)
        self.has_grad = np.zeros(len(entries), np.bool_)
        self.counts = np.array([entry.count for entry in entries], np.int64)
        self.chunks = -(-self.counts // CHUNK)
        self.words[:, HEADER.index("count")] = self.counts
        self.words[:, HEADER.index("first chunk")] = self.chunks.cumsum() - self.chunks
        options = [entry.settings.values.buffer_info()[0] for entry in entries]
        self.words[:, HEADER.index("options")] = options
        self.overlapping: list[int] = []
        is_native = guard.available() and not entries[0].is_sharded
        self._guard = (
            guard.Guard(entries, buffers, self.words, self.has_grad) if is_native else None
        )

    def bind(self, tensors: StepTensors) -> list[Entry]:
        """Read this step's addresses, and return the entries that are not as they were checked."""
        read = self._guard.read if self._guard else self._read_in_python
        changed, has_moved = read(tensors)
        if has_moved:
            sizes = self.counts * self.buffers[0][1].itemsize
            self.overlapping = strides.overlapping(self.words[:, _WEIGHT], sizes)
        return changed

    def turns(self, among: Mask | None) -> Iterator[Mask | None]:
        """Divide the chosen entries so that those that share memory run one after another."""
        if not self.overlapping:
            yield among
            return
        chosen = self.has_grad if among is None else among
        rows = np.arange(len(chosen))
        yield chosen & ~np.isin(rows, self.overlapping)
        yield from (rows == row for row in self.overlapping if chosen[row])

    def _read_in_python(self, tensors: StepTensors) -> tuple[list[Entry], bool]:
        changed, before = [], self.words[:, _WEIGHT].copy()
        for row, entry in enumerate(self.entries):
            grad = tensors.grads[entry.position]
            self.has_grad[row] = grad is not None
            if not is_unchanged(entry, tensors):
                changed.append(entry)
            elif grad is not None or entry.steps_idle:
                state = entry.local_state(tensors)
                tensors.held.append(found := [state[name] for name, _ in self.buffers])
                self.words[row, _WEIGHT:] = [0 if x is None else x.data_ptr() for x in found]
        return changed, bool((before != self.words[:, _WEIGHT]).any())
