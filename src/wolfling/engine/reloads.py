"""Notices that the weights were replaced between two steps, as by a rollback after a spike.

Some state is right only for the weights that the last step left: a move that is still owed, or
their average. Version counters cannot tell, as `.data` passes them by, and swapping an average in
and out raises them. So each step keeps a sample of the weights, which the next one compares.
"""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wolfling._compat import tensors as private
from wolfling.engine import shards, strides
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.plan import Plan
from wolfling.methods import average

_SAMPLE_SIZE = 196
_WORTH_A_SAMPLE = 1 << 18
"""A step of one pass is so quick that it samples only such tensors, and the largest of all."""


class _Sample(NamedTuple):
    values: Tensor
    version: int
    memory: tuple[Any, int] | None  # The slot that depends on the weights, and its version.


class _Watched(NamedTuple):
    position: int
    grid: tuple[slice, ...]
    slot: str | None
    can_wait: bool  # Whether the step may wait for the device, or for other processes.


class ReloadWatch:
    """Keeps a sample of some of a plan's tensors from one step to the next."""

    def __init__(self) -> None:
        self.watched: list[_Watched] = []
        self._samples: dict[Tensor, _Sample] = {}

    def choose(self, plan: Plan, has_coordinators: bool) -> None:
        """Decide which tensors to sample."""
        entries = [
            entry
            for _, entry in sorted(plan.entries.items())
            if has_coordinators or entry.step.spec.averages or _memory_of(entry)
        ]
        largest = max(entries, key=lambda entry: entry.param.numel(), default=None)
        self.watched = []
        for entry in entries:
            param, is_slow = entry.param, has_coordinators or not entry.step.is_separable
            if entry is largest or (
                param.ndim > 1 if is_slow else param.numel() >= _WORTH_A_SAMPLE
            ):
                can_wait = is_slow or (param.is_cpu and not entry.is_sharded)
                grid = _grid(shards.local(param).shape)
                self.watched.append(_Watched(entry.position, grid, _memory_of(entry), can_wait))
        if not self.watched:
            self.forget()

    def forget(self) -> None:
        self._samples = {}

    def take_samples(self, tensors: StepTensors) -> None:
        self._samples = samples = {}
        for position, grid, slot, _ in self.watched:
            param, memory = tensors.params[position], None
            if (held := (tensors.states[position] or {}).get(slot)) is not None:
                memory = weakref.ref(held), private.version(held)
            values = shards.local(param)[grid].clone()
            samples[param] = _Sample(values, private.version(param), memory)

    def change(self, plan: Plan, tensors: StepTensors) -> float:
        """Return the most that a tensor has changed since its sample, as a share of its norm."""
        changes, is_shared = None, False
        for position, grid, slot, can_wait in self.watched:
            param = tensors.params[position]
            sample = self._samples.get(param)
            if sample is None or not (can_wait or private.version(param) != sample.version):
                continue
            if sample.memory and _is_other(
                sample.memory, (tensors.states[position] or {}).get(slot)
            ):
                return 0.0  # The state has been loaded along with the weights.
            now = shards.local(param)[grid]
            is_shared = is_shared or shards.is_sharded(param)
            if now.device != sample.values.device or not torch.equal(now, sample.values):
                changes = np.zeros(len(plan.params)) if changes is None else changes
                changes[position] = _change(sample.values, now)
        if is_shared:
            changes = plan.add_over_shards(
                np.zeros(len(plan.params)) if changes is None else changes
            )
        return 0.0 if changes is None else float(changes.max())


def _memory_of(entry: Entry) -> str | None:
    """Name a slot of the tensor's that is right only for its present weights, if it has one."""
    spec = entry.step.spec
    slots = (spec.method.slots if spec.method.remembers_weights else {}) | average.SLOTS
    return next((name for name in slots if name in entry.step.slots), None)


def _is_other(memory: tuple[Any, int], held: Any) -> bool:
    reference, version = memory
    return held is None or reference() is not held or private.version(held) != version


def _grid(shape: torch.Size) -> tuple[slice, ...]:
    """Return slices that take about `_SAMPLE_SIZE` entries from all over a tensor."""
    steps, room = [1] * len(shape), float(_SAMPLE_SIZE)
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        steps[axis] = max(1, math.ceil(shape[axis] / room ** (1 / (len(shape) - done))))
        room /= max(1, math.ceil(shape[axis] / steps[axis]))
    return tuple(slice(None, None, step) for step in steps)


def _change(before: Tensor, after: Tensor) -> float:
    """Measure a change. Moving some weights towards zero, as clamps and masks do, is none."""
    before, after = (strides.real(x).cpu().double() for x in (before, after))
    if before.shape != after.shape or not after.isfinite().all():
        return 0.0
    length = float(after.norm())
    if not 2 * length >= float(before.norm()):  # They were far larger, or NaN.
        return 1.0
    shrunk = after.clamp(before.clamp(max=0), before.clamp(min=0))
    return float((after - shrunk).norm()) / length if length else 0.0
