"""Record the operations of a run, and replay them a few at a time, with other weights.

A model's `forward` cannot be paused at a layer while other batches catch up. A replay can.
Integers are constants on a tape. So each replay takes the branches and the experts that the
recorded run took, and its rows match that run's.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from wolfling.compress.divergence import predictions
from wolfling.model.examples import Example, call, probing
from wolfling.model.operations import Operation, unfused, watching
from wolfling.model.state import keeping_state

_SELECTIONS = ("index", "index_put", "masked_select", "masked_scatter")
"""Their masks decide the shapes of later tensors, so those are constants too."""


class Slot(NamedTuple):
    """A tensor that a step computes: its step's position, and which of the results it is."""

    step: int
    result: int


class View(NamedTuple):
    """A part of a tensor that existed before the run, such as a weight's transpose."""

    base: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, base: Tensor, part: Tensor) -> "View":
        offset = int(part.storage_offset() - base.storage_offset())
        return cls(base, tuple(part.shape), part.stride(), offset)

    def over(self, tensor: Tensor) -> Tensor:
        """Return the same part of a tensor that is laid out as the base is."""
        offset = tensor.storage_offset() + self.offset
        return tensor.detach().as_strided(self.shape, self.strides, offset)


@dataclass
class Step:
    """One operation. Its arguments hold slots and views in place of tensors.

    Attributes:
        layout: The shape and strides of its first result.
    """

    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layout: tuple[torch.Size, tuple[int, ...]] | None

    def sources(self) -> Iterator[Slot | View]:
        for argument in (*self.args, *self.kwargs.values()):
            for part in argument if type(argument) is list else [argument]:
                if isinstance(part, Slot | View):
                    yield part


@dataclass
class Tape:
    """A recorded run.

    Attributes:
        readers: The positions of the steps that read each slot. The outputs are read last.
        written: The tensors from before the run that it changes, of which a replay needs copies.
    """

    example: Example
    steps: list[Step] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)
    readers: dict[Slot, list[int]] = field(default_factory=dict)
    written: set[Tensor] = field(default_factory=set)


def record(model: nn.Module, example: Example) -> Tape:
    """Run a model in evaluation mode, and return what it did. Its state stays as it was."""
    recorder = _Recorder(tape := Tape(example))
    with keeping_state(model), probing(model), unfused(), watching(recorder.add):
        output = call(model, example)
    tape.outputs = [recorder.slots[x] for x in predictions(output) if x in recorder.slots]
    for slot in tape.outputs:
        tape.readers.setdefault(slot, []).append(len(tape.steps))
    return tape


class _Recorder:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.slots = WeakIdKeyDictionary()  # Weak, so that the run frees its activations.
        self._bases: dict[Tensor, Tensor] = {}

    def add(self, operation: Operation) -> None:
        results, function = _as_tuple(operation.result), operation.function
        if not any(map(_varies, results)) or operation.name.startswith("rand"):
            return
        first: Any = operation.args[0] if operation.args else None
        if _varies(first) and first not in self.slots:
            base = self._bases.get(first, first)
            if function.is_view or torch.Tag.inplace_view in function.tags:
                self._bases.update(dict.fromkeys(results, base))
                return
            if results[0] is first:
                self.tape.written.add(base)

        def source(tensor: Tensor) -> Any:
            is_selection = tensor.dtype == torch.bool and operation.name in _SELECTIONS
            if is_selection or not _varies(tensor):
                return tensor.clone()
            return self.slots.get(tensor) or View.of(self._bases.get(tensor, tensor), tensor)

        layout = (results[0].shape, results[0].stride()) if _varies(results[0]) else None
        args, kwargs = _converted(operation.args, operation.kwargs, Tensor, source)
        step, position = Step(operation.name, function, args, kwargs, layout), len(self.tape.steps)
        self.tape.steps.append(step)
        for slot in step.sources():
            if isinstance(slot, Slot):
                self.tape.readers.setdefault(slot, []).append(position)
        for number, result in enumerate(results):
            if _varies(result):
                self.slots[result] = Slot(position, number)


class Replay:
    """A run of a tape, which holds only the tensors that later steps still read.

    Args:
        replacements: What to read in place of some of the recorded model's tensors.
    """

    def __init__(self, tape: Tape, replacements: Mapping[Tensor, Tensor]) -> None:
        self.tape, self.position = tape, 0
        self._replacements = replacements
        self._values: dict[Slot, Tensor] = {}
        self._own = {base: copy.deepcopy(base.detach()) for base in tape.written}

    def fork(self) -> "Replay":
        """Return a replay that can run ahead of this one."""
        other = copy.copy(self)
        other._values, own = copy.deepcopy((self._values, list(self._own.values())))
        other._own = dict(zip(self._own, own, strict=True))
        return other

    def value(self, source: Slot | View) -> Tensor:
        if isinstance(source, Slot):
            return self._values[source]
        base = source.base
        return source.over(self._own.get(base, self._replacements.get(base, base)))

    def run_to(self, end: int) -> None:
        """Run the steps before this position."""
        while self.position < end:
            self.run_step()

    def run_step(self, change: Callable[[Tensor], Tensor] | None = None) -> None:
        """Run the next step. `change` may replace its result."""
        step = self.tape.steps[self.position]
        args, kwargs = _converted(step.args, step.kwargs, Slot | View, self.value)
        # Gradients are to tell what a tensor affects, which `detach` would hide.
        function = torch.ops.aten.alias if step.name == "detach" else step.function
        result = function(*args, **kwargs)
        if step.name == "convolution" and step.layout and result.stride() != step.layout[1]:
            result = result.new_empty_strided(*step.layout).copy_(result)  # As later views expect.
        for number, part in enumerate(_as_tuple(change(result) if change else result)):
            if (slot := Slot(self.position, number)) in self.tape.readers:
                self._values[slot] = part
        for source in step.sources():
            if isinstance(source, Slot) and self.tape.readers[source][-1] == self.position:
                self._values.pop(source, None)
        self.position += 1


def _varies(value: Any) -> bool:
    """Tell whether a value is a tensor that a replay computes anew."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.is_floating_point() or value.is_complex() or value.dtype == torch.bool


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, list | tuple) else (result,)


def _converted(
    args: tuple[Any, ...], kwargs: dict[str, Any], kind: Any, change: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Apply a function to an operation's arguments of some type, in lists too."""

    def convert(value: Any) -> Any:
        if isinstance(value, kind):
            return change(value)
        if isinstance(value, list | tuple):
            return [change(part) if isinstance(part, kind) else part for part in value]
        return value

    return tuple(map(convert, args)), {key: convert(value) for key, value in kwargs.items()}
