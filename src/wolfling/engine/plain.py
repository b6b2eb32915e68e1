"""The plain back end: the step as ordinary torch operations, on any device and in any layout."""

from collections.abc import Sequence

import torch

from wolfling.engine import storage
from wolfling.engine.formats import working_dtype
from wolfling.engine.member import Member
from wolfling.engine.program import Program, resolution_of
from wolfling.ops import Value
from wolfling.rules.base import State


class _TensorState(State):
    """Reads from storage on demand, and holds what is assigned until the step is complete."""

    def __init__(self, program: Program, stored: storage.Stored) -> None:
        self.program, self.stored = program, stored
        self.loaded: dict[str, Value] = {"warm_start": stored.get("warm_start")}
        self.assigned: dict[str, Value] = {}
        self.count = storage.real(stored["weight"]).numel()
        self.resolution = resolution_of(program.recipe)

    def __getitem__(self, name: str) -> Value:
        if name not in self.loaded:
            if self.kind(name) == "scalar":
                self.loaded[name] = float(self.stored[name])
            else:
                dtype = working_dtype(self.program.dtype)
                values = storage.read(self.stored, name, self.kind(name), dtype)
                self.loaded[name] = torch.atleast_1d(values)  # Or scalars would set its dtype.
        return self.loaded[name]

    def __setitem__(self, name: str, value: Value) -> None:
        self.loaded[name] = self.assigned[name] = value

    def kind(self, name: str) -> str:
        return self.program.slots[name].kind if name in self.program.slots else "signed"

    def commit(self) -> None:
        for name, value in self.assigned.items():
            if self.kind(name) == "scalar":
                self.stored[name].fill_(float(value))
        for name, value in self.assigned.items():
            if self.kind(name) != "scalar":
                storage.write(self.stored, name, value, self.program.formats.get(name))


def run(program: Program, member: Member, values: Sequence[float]) -> Value:
    """Run a program on one tensor, and return its answer. Nothing is stored until the end."""
    tensors = {"weight": member.param, "grad": member.grad.to_dense()}
    current = _TensorState(program, member.state | tensors)
    if "step" in program.slots:
        _ = current.t
    answer = program.source(program.recipe, program.dtype, current, program.recipe.options(values))
    current.commit()
    return answer
