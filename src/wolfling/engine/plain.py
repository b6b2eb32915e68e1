"""The plain back end: the step as ordinary torch operations, on any device and in any layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from wolfling import ops
from wolfling.engine import shards, storage
from wolfling.engine.formats import working_dtype
from wolfling.engine.member import Member
from wolfling.engine.program import Program, is_barrier, is_field, resolution_of
from wolfling.ops import Value
from wolfling.rules.base import Options, State


class _TensorState(State):
    """Reads from storage on demand, and holds what is assigned until the step is complete."""

    def __init__(self, program: Program, stored: storage.Stored, count: int) -> None:
        self.program, self.stored = program, stored
        self.loaded: dict[str, Value] = {"warm_start": stored.get("warm_start"), "count": count}
        self.assigned: dict[str, Value] = {}
        self.count, self.resolution = count, resolution_of(program.recipe)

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


class _ShardedReplay(Interpreter):
    """Runs a program on one shard, and meets the other processes only at its barriers."""

    def __init__(self, state: _TensorState, options: Options, like: Tensor) -> None:
        super().__init__(torch.nn.Module(), graph=state.program.graph)
        self.state, self.options, self.like = state, vars(options), like
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        if node.op == "placeholder":
            name = str(node.target)
            return self.options[name] if name in self.options else self.state[name]
        if node.target is ops.dot:
            return shards.total(super().run_node(node), self.like)
        if not is_barrier(node):
            return super().run_node(node)
        assert callable(node.target)
        answer = node.target(*map(self.whole, node.args))
        return shards.part_of(answer, self.like) if is_field(node) else answer

    def whole(self, arg: Any) -> Any:
        if isinstance(arg, Node) and is_field(arg):
            return shards.gather(shards.spread(self.env[arg], self.like))
        return self.env[arg] if isinstance(arg, Node) else arg


def run(program: Program, member: Member, values: Sequence[float]) -> Value:
    """Run a program on one tensor, and return its answer. Nothing is stored until the end."""
    grad = shards.part_of(member.grad, member.param).to_dense()
    stored = member.stored | {"weight": shards.local(member.param), "grad": grad}
    current = _TensorState(program, stored, member.whole.numel())
    options = program.recipe.options(values)
    if member.is_sharded:
        answer, *results = _ShardedReplay(current, options, member.whole).run()
        for (name, _), value in zip(program.assignments, results, strict=True):
            current[name] = value
    else:
        if "step" in program.slots:
            _ = current.t
        answer = program.source(program.recipe, program.dtype, current, options)
    current.commit()
    return answer
