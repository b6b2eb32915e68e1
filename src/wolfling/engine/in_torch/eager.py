"""The eager back end: a program as ordinary torch operations, on any device and in any layout."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wolfling import ops
from wolfling.engine import shards, stored, strides
from wolfling.engine.bucket import Arguments, Bucket, Mask, Outputs
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.formats import working_dtype
from wolfling.engine.in_torch.scalars import leaf_number
from wolfling.engine.program import Program
from wolfling.methods.base import Phase
from wolfling.ops import table
from wolfling.ops.graph import Node
from wolfling.ops.table import BOOL, INT, REAL, Barrier, Leaf, Part, Primitive


class EagerBucket(Bucket):
    """Takes one tensor at a time. It is the reference for the other back ends."""

    name = "torch"

    @staticmethod
    def takes(entry: Entry, tensors: StepTensors) -> bool:
        return True

    def run(
        self, phase: Phase, tensors: StepTensors, among: Mask | None, arguments: Arguments
    ) -> Outputs:
        rows = self.chosen(tensors, among)
        results = [self.run_one(self.entries[i], phase, tensors, arguments) for i in rows]
        outputs: Outputs = {}
        for name, node in self.entries[0].step.programs[phase].outputs.items():
            values = [result[name] for result in results]
            if node.op is Barrier.COLLECT:
                owners = np.repeat(rows, [len(listed) for listed in values])[:, None]
                outputs[name] = np.concatenate([owners, to_numpy(torch.cat(values))], axis=1)
            else:
                outputs[name] = np.zeros(len(self.entries))
                on_device = isinstance(values[0], Tensor)  # Then all are fetched in one wait.
                outputs[name][rows] = to_numpy(torch.stack(values)) if on_device else values
        return outputs

    def run_one(
        self, entry: Entry, phase: Phase, tensors: StepTensors, arguments: Arguments
    ) -> dict:
        """Run a phase on one tensor, and return its outputs. Nothing is stored until the end."""
        program, state = entry.step.programs[phase], entry.local_state(tensors)
        if "grad" in program.slots:
            state["grad"] = shards.part_of(tensors.grads[entry.position], entry.param).to_dense()
        return Evaluation(program, entry, state, arguments).commit()


def to_numpy(values: Tensor) -> Any:
    return values.cpu().double().numpy()


class Evaluation:
    """The values of a program's nodes for one tensor. Per-tensor ones are NumPy numbers.

    On a shard, a program that is not separable meets the other processes at its barriers.
    """

    def __init__(
        self, program: Program, entry: Entry, state: stored.Stored, arguments: Arguments
    ) -> None:
        self.program, self.entry, self.state, self.arguments = program, entry, state, arguments
        self.working, self.weight = working_dtype(program.dtype), strides.real(state["weight"])
        self.like = entry.unsharded if entry.is_sharded and not program.is_separable else None
        self.values: dict[Node, Any] = {}
        self.aliases: list[Tensor] = []  # The values that are the stored tensors themselves.
        with np.errstate(all="ignore"):
            for node, done_with in program.lifetimes:
                self.values[node] = self.compute(node, [self.values[arg] for arg in node.args])
                for finished in done_with:
                    del self.values[finished]

    def commit(self) -> dict[str, Any]:
        """Store what the program assigns, and return its outputs."""
        program, values = self.program, self.values
        final = {name: values[node] for name, node in dict(program.assignments).items()}
        for name, value in final.items():
            if any(value is alias for alias in self.aliases):  # It may be overwritten first.
                final[name] = value.clone()
        seed = values[program.rounding_seed] if program.rounding_seed else 0
        for name, value in final.items():
            if program.slots[name].shape == "scalar":
                self.state[name].fill_(float(value))
            else:
                value = value.view(()) if not strides.real(self.state[name]).ndim else value
                stored.write(self.state, name, value, program.formats.get(name), seed)
        return {name: values[node] for name, node in program.outputs.items()}

    def compute(self, node: Node, args: list[Any]) -> Any:
        if isinstance(node.op, Primitive):
            return apply(node, args, self.working)
        if node.op is Part.ITEM:
            return self.number(args[0][node.data])
        if isinstance(node.op, Barrier):
            return self.barrier(node, [plain(arg) for arg in args])
        if node.op is Leaf.INDEX:
            return torch.atleast_1d(strides.memory_indices(self.weight))
        if node.op is not Leaf.STORED:
            return leaf_number(node, self.entry, self.arguments)
        slot = self.program.slots[node.data]
        if slot.shape != "weights":
            held: Any = self.state.get(node.data)
            return np.float64(float(held)) if slot.shape == "scalar" else held
        values = stored.read(self.state, node.data, self.working, slot.is_square)
        values = torch.atleast_1d(values)  # Or its dtype would yield to a scalar's.
        if node.data not in self.program.formats:
            self.aliases.append(values)
        return values

    def barrier(self, node: Node, args: list[Any]) -> Any:
        like = self.like
        if node.op is Barrier.DOT:
            total = ops.dot(*args)
            return self.number(total if like is None else shards.total(total, like))
        if node.op is Barrier.COLLECT:
            order = strides.memory_order(self.weight)
            chosen, scores = (strides.permuted(arg, order).flatten() for arg in args[:2])
            indices = chosen.nonzero()[: int(self.arguments["capacity"]), 0]
            return torch.stack([indices.cpu().double(), scores[indices].cpu().double()], dim=1)
        if like is not None:
            pairs = zip(node.args, args, strict=True)
            args = [shards.gather(shards.spread(x, like)) if a.is_field else x for a, x in pairs]
        if node.op is Barrier.PEAK:
            return ops.peak(*args)
        if node.op is Barrier.TOPK_STATS:
            return ops.topk_stats(args[0], node.data)
        (result,) = node.data.on([args])
        result = result if like is None else shards.part_of(result, like)
        return result.to(self.working).expand(self.weight.shape or 1)

    def number(self, value: Any) -> Any:
        """Off the CPU a reduction stays on its device, so that nothing waits for it."""
        return np.float64(float(value)) if self.weight.is_cpu else value


def apply(node: Node, args: list[Any], working: torch.dtype) -> Any:
    """Apply a node's primitive to tensors and NumPy numbers."""
    assert isinstance(node.op, Primitive)
    like = next((arg for arg in args if isinstance(arg, Tensor)), None)
    if like is None:
        return node.op.number(*args)
    narrow: Callable[[Any], Any] = np.float32 if working == torch.float32 else np.float64
    args = [plain(narrow(arg) if isinstance(arg, np.floating) else arg) for arg in args]
    dtype = {REAL: working, INT: torch.int32, BOOL: torch.bool}[node.kind]
    if node.op is table.WHERE and not any(isinstance(arg, Tensor) for arg in args[1:]):
        args[1] = like.new_full((), args[1], dtype=dtype)
    result = node.op.torch(*args)
    return result if result.dtype == dtype else result.to(dtype)


def plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
