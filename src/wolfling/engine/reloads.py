"""Notices that the weights were replaced between two steps, as by a rollback after a spike.

Some state is right only for the weights that the last step left: a move that is still owed, or
their average. Version counters cannot tell, as `.data` passes them by, and swapping an average in
and out raises them. So each step keeps a sample of the weights, which the next one compares.
"""

import ctypes
import math
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wolfling._compat import tensors as private
from wolfling.engine import shards, strides
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.plan import Plan
from wolfling.methods import average

_SAMPLE_SIZE = 196
_NEVER_USUAL = 0.25
_BYTES = {2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}

# A sample must cost little beside the step. So the watch takes the largest tensor and all that are
# large. A step with a coordinator is slower, and can afford many of its smaller matrices too.
_LARGE, _MANY = 1 << 17, 64


class ReloadWatch:
    """Keeps a sample of some of a plan's tensors from one step to the next.

    Attributes:
        samples: By position, of the tensors that it watches.
        has_samples: Whether they are of the last step. After a load, there was none.
    """

    def __init__(self) -> None:
        self.samples: dict[int, _Sample] = {}
        self._slot: tuple[int, str] | None = None  # One that depends on the weights, and whose.
        self._slot_was: tuple[weakref.ref[Tensor], int] | None = None
        self.has_samples = False
        self._change = self._last_change = 0.0  # Before this step, and before the last one.

    def choose(self, plan: Plan, has_coordinators: bool) -> None:
        """Decide which tensors to watch. The samples of those that stay are kept."""
        slots = {p: slot for p, entry in plan.entries.items() if (slot := _dependent_slot(entry))}
        entries = [e for p, e in plan.entries.items() if has_coordinators or p in slots]
        entries.sort(key=lambda entry: entry.param.numel(), reverse=True)
        old, self.samples = {sample.param: sample for sample in self.samples.values()}, {}
        for rank, entry in enumerate(entries):
            param, waits = entry.param, has_coordinators or not entry.step.is_separable
            is_affordable = has_coordinators and rank < _MANY and param.ndim > 1
            if rank == 0 or param.numel() >= _LARGE or is_affordable:
                self.samples[entry.position] = sample = old.get(param) or _Sample(param, waits)
                sample.forget_form()
        if (first := next(iter(slots.items()), None)) != self._slot:
            self._slot, self._slot_was = first, None
        self.has_samples &= bool(self.samples)

    def forget(self) -> None:
        """Let the next step take the weights as it finds them."""
        self.has_samples = False

    def take_samples(self, tensors: StepTensors) -> None:
        for sample in self.samples.values():
            sample.take()
        if (held := self._slot_in(tensors)) is not None:
            self._slot_was = weakref.ref(held), private.version(held)
        self.has_samples, self._last_change = True, self._change

    def change(self, plan: Plan, tensors: StepTensors) -> float:
        """Return the most that a tensor has changed since the last step, as a share of its norm.

        A small change that comes before every step, such as noise, is part of the training.
        """
        self._change = 0.0
        suspects = [p for p, sample in self.samples.items() if sample.may_have_changed()]
        if not suspects or self._was_state_loaded_too(tensors):
            return 0.0
        changes = np.zeros(len(plan.params))
        changes[suspects] = [self.samples[position].change() for position in suspects]
        self._change = float(plan.add_over_shards(changes).max())
        return self._change if self._change > min(3 * self._last_change, _NEVER_USUAL) else 0.0

    def _slot_in(self, tensors: StepTensors) -> Tensor | None:
        state = self._slot and tensors.states[self._slot[0]]
        return state.get(self._slot[1]) if self._slot and state else None

    def _was_state_loaded_too(self, tensors: StepTensors) -> bool:
        """Some tools write a checkpoint's state past `load_state_dict`."""
        if self._slot_was is None or (held := self._slot_in(tensors)) is None:
            return False
        was, version = self._slot_was
        return was() is not held or private.version(held) != version


def _dependent_slot(entry: Entry) -> str | None:
    """If some of a tensor's state goes with its present weights, name a slot of that state.

    A scalar serves best, as it stays the same object when the weights change their layout.
    """
    method = entry.step.spec.method
    for slots in (method.slots if method.remembers_weights else {}, average.SLOTS):
        used = {slot.shape: name for name, slot in slots.items() if name in entry.step.slots}
        if "weights" in used:
            return used.get("scalar", used["weights"])
    return None


class _Sample:
    """A grid of one tensor's entries.

    On the CPU they are read as bytes, straight from memory, which takes a twentieth of the time of
    torch's indexing. Elsewhere a comparison makes the step wait for the device or for other
    processes. A step that need not wait otherwise then goes by the version counter.
    """

    def __init__(self, param: Tensor, waits_anyway: bool) -> None:
        self.param, self._waits_anyway = param, waits_anyway
        self._taken: bytes | Tensor | None = None
        self._dtype, self._version = param.dtype, 0
        self.forget_form()

    def forget_form(self) -> None:
        """The plan sees a change of shape, strides or dtype. A move in memory is seen here."""
        self._memory: tuple[int, int] | None = None
        self._bytes: Any = None
        self._is_on_cpu = type(self.param) in (Tensor, torch.nn.Parameter) and self.param.is_cpu

    def take(self) -> None:
        self._taken, self._dtype = self._read(), self.param.dtype
        if not self._is_on_cpu:
            self._version = private.version(self.param)

    def may_have_changed(self) -> bool:
        if self._is_on_cpu and type(self._taken) is bytes:
            return self._read() != self._taken
        is_touched = self._waits_anyway or private.version(self.param) != self._version
        return self._taken is not None and is_touched

    def change(self) -> float:
        before = _as_reals(self._taken, self._dtype)
        return _change(before, _as_reals(_grid_of(shards.local(self.param)), self.param.dtype))

    def _read(self) -> bytes | Tensor:
        param = self.param
        if not self._is_on_cpu:
            return _grid_of(shards.local(param)).clone()
        if (memory := (param.data_ptr(), param.nbytes)) != self._memory:
            self._memory, self._bytes = memory, _view_of_memory(_grid_of(param))
        return self._bytes.tobytes()


def _grid_of(tensor: Tensor) -> Tensor:
    """View about `_SAMPLE_SIZE` entries from all over a tensor."""
    shape = tensor.shape
    steps, room = [1] * len(shape), float(_SAMPLE_SIZE)
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        steps[axis] = max(1, math.ceil(shape[axis] / room ** (1 / (len(shape) - done))))
        room /= max(1, math.ceil(shape[axis] / steps[axis]))
    return tensor[tuple(slice(None, None, step) for step in steps)]


def _view_of_memory(view: Tensor) -> Any:
    """Return an array of a tensor's bytes that does not keep them alive."""
    has_entries = view.is_cpu and view.numel() and view.untyped_storage().nbytes()
    if not (has_entries and private.is_plain_memory(view)):
        return np.empty(0)
    size = view.itemsize * strides.extent(view.shape, view.stride())
    memory = memoryview((ctypes.c_char * size).from_address(view.data_ptr()))
    steps = [view.itemsize * step for step in view.stride()]
    return np.ndarray(view.shape, _BYTES[view.itemsize], memory, strides=steps)


def _as_reals(sample: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(sample, bytes):
        sample = torch.frombuffer(bytearray(sample), dtype=dtype) if sample else torch.empty(0)
    return strides.real(sample).cpu().double().flatten()


def _change(before: Tensor, after: Tensor) -> float:
    """Measure a change. Moving some weights towards zero, as clamps and masks do, is none."""
    if before.shape != after.shape or not after.isfinite().all():
        return 0.0
    length = float(after.norm())
    if not 2 * length >= float(before.norm()):  # They were far larger, or NaN.
        return 1.0
    shrunk = after.clamp(before.clamp(max=0), before.clamp(min=0))
    return float((after - shrunk).norm()) / length if length else 0.0
