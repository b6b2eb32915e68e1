"""Labels on the indices of tensors, which tell which weights stand for the same channel.

Each index along each axis of each weight starts with a label of its own. A tensor computed from
weights inherits labels along some of its axes. Labels that meet, as in a residual sum, are joined
into one channel. A channel that reaches something that needs all its indices is pinned.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

Ids = NDArray[np.intp]
Axis = Ids | None
"""The labels along one axis, or None if its size does not follow any weight's."""

FIXED = "they meet a tensor of fixed size"
LAST_ONE = "one channel is left"
INDEXED = "the model picks some of them by index"


class Labelled(NamedTuple):
    """What is known of a tensor. It `is_weight` if it is a weight, at most rearranged."""

    axes: list[Axis]
    is_weight: bool = False


class Labels:
    """A union-find structure over labels, and the labels of every live tensor.

    Attributes:
        own: The labels of each weight's axes, by the weight's name.
        reads: For each label of a weight, whether a layer sums over that index.
        writes: For each label of a weight, whether that index is one of a layer's outputs.
        sliced: The layers' outputs that the model cuts up by position, as it does a fused
            projection of queries, keys and values.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._parents, self._pins = np.zeros(0, np.intp), np.zeros(0, np.intp)
        self._count = 0
        self._reasons = [""]
        self._tensors = WeakTensorKeyDictionary()
        self.own = {name: [self.fresh(size) for size in w.shape] for name, w in weights.items()}
        self.reads, self.writes = np.zeros((2, self._count), bool)
        self.sliced: list[Ids] = []
        for name, weight in weights.items():
            self.put(weight, self.own[name], is_weight=True)

    def fresh(self, size: int) -> Ids:
        """Return labels that nothing else has."""
        start, self._count = self._count, self._count + size
        if self._count > len(self._parents):
            more = np.arange(len(self._parents), 2 * self._count)
            self._parents = np.concatenate([self._parents, more])
            self._pins = np.concatenate([self._pins, np.zeros_like(more)])
        return np.arange(start, self._count)

    def get(self, tensor: Tensor) -> Labelled:
        axes, is_weight = self._tensors.get(tensor) or Labelled([None] * tensor.ndim)
        return Labelled(list(axes), is_weight)

    def axes(self, tensor: Tensor) -> list[Axis]:
        return self.get(tensor).axes

    def put(self, tensor: Tensor, axes: Iterable[Axis], is_weight: bool = False) -> None:
        """Label a tensor. An axis of size 1 is pinned, since it may be broadcast."""
        kept: list[Axis] = []
        for axis, size in zip(axes, tensor.shape, strict=True):
            if size <= 1:
                self.pin([axis], LAST_ONE)
            kept.append(axis if size > 1 else None)
        self._tensors[tensor] = Labelled(kept, is_weight)

    def find(self, ids: Ids) -> Ids:
        """Return the channel of each label, which is its least label."""
        roots = self._parents[ids]
        while not np.array_equal(above := self._parents[roots], roots):
            self._parents[roots] = roots = self._parents[above]
        self._parents[ids] = roots
        return roots

    def join(self, *axes: Axis) -> Axis:
        """Make one channel of the labels at each index, and return the labels of the result."""
        labelled = [axis for axis in axes if axis is not None]
        if len(labelled) < len(axes):
            self.pin(labelled, FIXED)
        for other in labelled[1:]:
            self._unite(labelled[0], other)
        return labelled[0] if labelled else None

    def join_rows(self, ids: Ids) -> Ids:
        """Make one channel of each row of a matrix of labels, and return a label for each."""
        self._unite(np.broadcast_to(ids[:, :1], ids.shape), ids)
        return ids[:, 0]

    def _unite(self, first: Ids, second: Ids) -> None:
        while (apart := (first := self.find(first)) != (second := self.find(second))).any():
            first, second = np.minimum(first, second)[apart], np.maximum(first, second)[apart]
            self._parents[second] = first
            self._pin_channels(self.find(second), self._pins[second])

    def pin(self, axes: Iterable[Axis], reason: str) -> None:
        """Keep these channels whole. The first reason that a channel is given stands."""
        for axis in axes:
            if axis is not None:
                if reason not in self._reasons:
                    self._reasons.append(reason)
                self._pin_channels(self.find(axis), np.full(len(axis), self._reasons.index(reason)))

    def _pin_channels(self, channels: Ids, pins: Ids) -> None:
        new = (pins > 0) & (self._pins[channels] == 0)
        self._pins[channels[new]] = pins[new]

    def reasons(self, channels: Ids) -> list[str]:
        """Return why each channel is pinned, or "" if it is not."""
        return [self._reasons[pin] for pin in self._pins[channels]]

    def is_removable(self, axis: Axis) -> bool:
        """Tell whether an axis holds any weight's channel that is not pinned."""
        if axis is None:
            return False
        channels = self.find(axis)
        return bool(((channels < len(self.reads)) & (self._pins[channels] == 0)).any())

    def is_unpinned(self, axis: Axis) -> bool:
        return axis is not None and not self._pins[self.find(axis)].any()

    def is_output_of_a_layer(self, axis: Ids) -> bool:
        return bool((axis < len(self.writes)).all() and self.writes[axis].all())

    def mark(self, role: NDArray[np.bool_], axis: Axis) -> None:
        """Note in `reads` or `writes` what a layer does with this axis of a weight."""
        if axis is not None:
            role[axis[axis < len(role)]] = True
