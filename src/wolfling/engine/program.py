"""Traces a phase into a graph, which tells what state it needs and is what back ends run."""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from wolfling.engine.formats import Format, format_of, scales_of
from wolfling.methods.base import Phase
from wolfling.methods.spec import StepSpec
from wolfling.ops import TraceError, Value, where
from wolfling.ops.graph import Extent, Node, in_order, lifetimes
from wolfling.ops.table import INT, REAL, Barrier, Leaf
from wolfling.ops.tracing import Traced, node_of
from wolfling.rules.base import Options, Slot, State

_TENSORS = {"weight": Slot(), "grad": Slot()}


@dataclass(frozen=True, eq=False)
class Program:
    """One phase of a step, for weights of one dtype.

    Programs are equal if the same compiled code serves them. They may still differ in their
    numbers and in the torch code that they call, which lie at the same indices in `nodes`.

    Attributes:
        nodes: Every value, operands first.
        assignments: Each value given to the weights or the state, in order.
        outputs: What the phase returned.
        slots: The tensors that it reads or assigns, the weights and gradient included.
        formats: The format of each of them that is rounded when it is stored.
        rounding_seed: What seeds that rounding.
    """

    dtype: torch.dtype
    nodes: list[Node]
    assignments: list[tuple[str, Node]] = field(default_factory=list)
    outputs: dict[str, Node] = field(default_factory=dict)
    slots: dict[str, Slot] = field(default_factory=dict)
    formats: dict[str, Format] = field(default_factory=dict)
    rounding_seed: Node | None = None

    @cached_property
    def is_separable(self) -> bool:
        """Whether it calls no torch code, and each weight alone decides what is stored for it."""
        stored = in_order(node for _, node in self.assignments)
        calls_torch = any(node.op is Barrier.CALL_TORCH for node in self.nodes)
        return not (calls_torch or any(node.is_barrier for node in stored))

    @cached_property
    def has_barriers(self) -> bool:
        return any(node.is_barrier for node in self.nodes)

    @cached_property
    def index_of(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def lifetimes(self) -> list[tuple[Node, list[Node]]]:
        """Each node, with the operands that nothing needs after it."""
        kept = [*dict(self.assignments).values(), *self.outputs.values(), self.rounding_seed]
        return lifetimes(self.nodes, kept)

    @cached_property
    def buffer_names(self) -> set[str]:
        """The per-weight tensors that it reads or assigns, with their block scales."""
        names = {name for name, slot in self.slots.items() if slot.shape == "weights"}
        return names | self.scale_names

    @cached_property
    def scale_names(self) -> set[str]:
        return {scales_of(name) for name, one in self.formats.items() if one.scale}

    @cached_property
    def signature(self) -> str:
        """Text that is the same for equal programs."""

        def compiled_data(node: Node) -> Any:
            if node.op is Barrier.CALL_TORCH:
                return node.data.batched
            return None if node.op in (Leaf.NUMBER, Barrier.TOPK_STATS) else node.data

        nodes = [
            (node.op.name, [self.index_of[arg] for arg in node.args], compiled_data(node))
            for node in self.nodes
        ]
        results = [
            (n, self.index_of[node]) for n, node in (*self.assignments, *self.outputs.items())
        ]
        slots = [
            (name, callable(slot.shape) or slot.shape, slot.is_square, slot.skip_if_unchanged)
            for name, slot in self.slots.items()
        ]
        formats = [(name, stored.dtype) for name, stored in self.formats.items()]
        seed = self.rounding_seed and self.index_of[self.rounding_seed]
        return sys.intern(repr((self.dtype, nodes, results, slots, formats, seed)))

    def __hash__(self) -> int:
        return hash(self.signature)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.signature == other.signature


def trace(phase: Phase, spec: StepSpec, dtype: torch.dtype) -> Program:
    """Record a phase. What cannot be right on every back end raises `ValueError`."""
    state = _TracedState(spec, dtype)
    variables = {
        name: Traced(Node(Leaf.OPTION, data=index), truth=None if name == "lr" else True)
        for index, name in enumerate(spec.variables)
    }
    returned = phase(spec, state, Options(**dict(spec.constants), **variables)) or {}
    outputs = {name: node_of(value, REAL, "an output") for name, value in returned.items()}

    formats = {name: stored for name in state.values if (stored := state.format_of(name))}
    seed = None
    if formats.keys() & dict(state.assignments):
        given = state.rounding_seed
        seed = node_of(state.t if given is None else given, REAL, "a seed")
    roots = [*(node for _, node in state.assignments), *outputs.values(), *filter(None, [seed])]
    slots = {name: state.declared[name] for name in state.values}
    nodes = in_order(roots)
    for operand in (
        arg for node in nodes if node.op is not Barrier.CALL_TORCH for arg in node.args
    ):
        if operand.op is Leaf.STORED and callable(slots[operand.data].shape):
            raise TraceError(f"arithmetic on {operand.data!r}", "give it to ops.call_torch")
    return Program(dtype, nodes, state.assignments, outputs, slots, formats, seed)


class _TracedState(State):
    def __init__(self, spec: StepSpec, dtype: torch.dtype) -> None:
        self.spec, self.declared = spec, spec.slots | _TENSORS
        self.values: dict[str, Traced] = {}
        self.arguments: dict[str, Traced] = {}
        self.assignments: list[tuple[str, Node]] = []
        self.dtype, self.step_sizes = dtype, spec.method.step_sizes
        self.count = Traced(Node(Leaf.COUNT))
        self.index = Traced(Node(Leaf.INDEX, kind=INT, extent=Extent.FIELD))
        stored = format_of(spec.state_dtype)
        self.resolution = stored.resolution if stored else 0.0

    def __getitem__(self, name: str) -> Value:
        if name not in self.values:
            extent = Extent.FIELD if self.slot(name).shape == "weights" else Extent.SCALAR
            self.values[name] = Traced(Node(Leaf.STORED, data=name, extent=extent))
        return self.values[name]

    def __setitem__(self, name: str, value: Value) -> None:
        node, shape = node_of(value, REAL, f"assigning {name!r}"), self.slot(name).shape
        if name == "grad" or callable(shape) or (node.is_field and shape == "scalar"):
            raise TraceError(f"this assignment of {name!r}", "declare a slot of the value's shape")
        if shape == "weights" and not node.is_field:
            node = where(self.index == self.index, Traced(node), 0.0).node  # One for each weight.
        self.values[name] = Traced(node)
        self.assignments.append((name, node))

    def argument(self, name: str) -> Value:
        return self.arguments.setdefault(name, Traced(Node(Leaf.ARGUMENT, data=name)))

    def slot(self, name: str) -> Slot:
        if name not in self.declared:
            raise TraceError(f"the state {name!r}", "declare it in the rule's state")
        return self.declared[name]

    def format_of(self, name: str) -> Format | None:
        if name in _TENSORS:
            return format_of(self.dtype)
        slot = self.declared[name]
        dtype = max(self.spec.state_dtype, slot.least_precision, key=lambda dtype: dtype.itemsize)
        return format_of(dtype, slot.is_square) if slot.shape == "weights" else None
