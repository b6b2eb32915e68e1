"""What a back end must do for the tensors that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wolfling._compat.tensors import has_own_memory, is_plain_memory
from wolfling.engine import shards, stored, strides
from wolfling.engine.entry import Entry, StepTensors, has_freed_memory
from wolfling.methods.base import Phase

Mask: TypeAlias = NDArray[np.bool_]
Arguments: TypeAlias = Mapping[str, float | NDArray[np.float64]]
"""A number for every tensor, or an array with one for each position in the plan."""
Outputs: TypeAlias = dict[str, NDArray[np.float64]]
"""A number for each tensor. What `ops.collect` lists has a row for each entry instead, of its
tensor, its index in memory and its value. At most the argument `capacity` need be listed."""


class Bucket(ABC):
    """Tensors that one back end steps together.

    Attributes:
        name: The back end's, as `Optimizer.backends` gives it.
        needs_weights_layout: Whether a gradient in another layout must first be copied.
    """

    name: ClassVar[str]
    needs_weights_layout: ClassVar[bool] = False

    def __init__(self, entries: list[Entry], key: Any) -> None:
        self.entries = entries
        self.positions = np.array([entry.position for entry in entries], np.int64)

    @staticmethod
    @abstractmethod
    def takes(entry: Entry, tensors: StepTensors) -> bool:
        """Tell whether this back end can step a tensor as it now is."""

    @staticmethod
    def key(entry: Entry, tensors: StepTensors) -> Hashable:
        """Return what the entries of one bucket have in common."""
        return entry.step.signature, entry.param.device, entry.is_sharded

    def bind(self, tensors: StepTensors) -> list[Entry]:
        """Take up this step's tensors, and return the entries that are not as they were checked."""
        return [entry for entry in self.entries if not is_unchanged(entry, tensors)]

    @abstractmethod
    def run(
        self, phase: Phase, tensors: StepTensors, among: Mask | None, arguments: Arguments
    ) -> Outputs:
        """Run a phase on the entries where `among` is set, or else on those with a gradient."""

    def chosen(self, tensors: StepTensors, among: Mask | None) -> list[int]:
        """Return the rows, in this bucket, of the entries that `run` is to take."""
        if among is not None:
            return np.flatnonzero(among).tolist()
        return [i for i, e in enumerate(self.entries) if tensors.grads[e.position] is not None]


def merge(outputs: Outputs, part: Outputs, indices: NDArray[np.int64], total: int) -> None:
    """Add the outputs of some tensors, which have these indices among a total."""
    for name, values in part.items():
        if values.ndim == 1:
            outputs.setdefault(name, np.zeros(total))[indices] += values
        else:
            values[:, 0] = indices[values[:, 0].astype(np.int64)]
            outputs[name] = np.concatenate([outputs.get(name, values[:0]), values])


def is_plain(entry: Entry, tensors: StepTensors) -> bool:
    """Whether the weights and state are plain, dense memory, and the gradient can be made so."""
    param, grad, state = entry.param, tensors.grads[entry.position], tensors.states[entry.position]
    if grad is not None and not (
        grad.dtype == param.dtype
        and shards.placed_alike(param, grad)
        and (type(grad) is Tensor or has_own_memory(shards.local(grad)))
    ):
        return False
    weight = shards.local(param)
    return (
        is_plain_memory(weight)
        and strides.is_dense(weight)
        and all(is_plain_memory(shards.local(state[name])) for name in entry.step.buffers)
    )


def is_unchanged(entry: Entry, tensors: StepTensors) -> bool:
    """Compare an entry's tensors with its fingerprint, which the first call takes."""
    grad, state = tensors.grads[entry.position], tensors.states[entry.position]
    if grad is None and not entry.steps_idle:
        return entry.fingerprint is not None
    if state is None:
        return False
    step = entry.step
    held = [entry.param, *(state.get(name) for name in (*step.buffers, *step.metadata))]
    forms = list(map(form_of, held))
    if entry.fingerprint is None:
        entry.fingerprint = forms, form_of(grad)
    return (
        forms == entry.fingerprint[0]
        and (grad is None or form_of(grad) == entry.fingerprint[1])
        and not has_freed_memory(grad, *held)
        and not any(stored.has_left_its_scales(state, name) for name in step.codes)
    )


def form_of(value: Any) -> Any:
    """Return all about a tensor, except its memory, that its checks and back end depend on."""
    if not isinstance(value, Tensor):
        return value
    if shards.is_sharded(value):
        return shards.placement(value), form_of(shards.local(value))
    form = type(value), value.dtype, value.shape, value.device
    if value.layout is not torch.strided:
        return *form, value.layout, value.dense_dim()
    return *form, value.stride(), value.is_conj(), value.is_neg()
