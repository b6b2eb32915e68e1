"""A program's per-tensor values for many tensors at once, in NumPy on the host."""

from typing import Any

import numpy as np
import torch

from wolfling._compat.tensors import foreach
from wolfling.engine.bucket import Arguments
from wolfling.engine.entry import Entry
from wolfling.engine.program import Program
from wolfling.engine.stored import Stored
from wolfling.methods.base import Phase
from wolfling.ops.graph import Node
from wolfling.ops.table import BOOL, INT, REAL, Leaf, Primitive

_NUMBER_TYPES = {REAL: np.float64, INT: np.int32, BOOL: np.bool_}


def leaf_number(node: Node, entry: Entry, arguments: Arguments) -> Any:
    """Return one tensor's value of a per-tensor leaf that is not state."""
    if node.op is Leaf.OPTION:
        return np.float64(entry.settings.values[node.data])
    if node.op is Leaf.ARGUMENT:
        given = arguments[node.data]
        return np.float64(given[entry.position] if isinstance(given, np.ndarray) else given)
    if node.op is Leaf.COUNT:
        return np.float64(entry.unsharded.numel())
    return _NUMBER_TYPES[node.kind](node.data)


class Scalars:
    """Works each value out when it is first asked for: one number if all tensors share it."""

    def __init__(
        self, phase: Phase, entries: list[Entry], states: list[Stored], arguments: Arguments
    ) -> None:
        self.phase, self.entries, self.states, self.arguments = phase, entries, states, arguments
        self.program: Program = entries[0].step.programs[phase]
        self._known: dict[Node, Any] = {}

    def __getitem__(self, node: Node) -> Any:
        if node not in self._known:
            value = self._compute(node)
            is_shared = isinstance(value, np.ndarray) and (value == value[0]).all()
            self._known[node] = value[0] if is_shared else value
        return self._known[node]

    def operand(self, node: Node, working: torch.dtype) -> Any:
        """Return a value as the arithmetic on weights is to see it."""
        is_narrowed = node.kind is REAL and working == torch.float32
        return np.float32(self[node]) if is_narrowed else self[node]

    def commit(self) -> None:
        """Store the per-tensor values that the program assigns. It comes last."""
        final = dict(self.program.assignments).items()
        for name, value in [(name, self[node]) for name, node in final if not node.is_field]:
            values = torch.from_numpy(np.full(len(self.states), value, np.float64)).unbind()
            foreach("copy_")([state[name] for state in self.states], values)

    def _compute(self, node: Node) -> Any:
        if isinstance(node.op, Primitive):
            return node.op.number(*(self[arg] for arg in node.args))
        if node.op is Leaf.STORED:
            return np.array([state[node.data].item() for state in self.states], np.float64)
        if node.op is Leaf.CONSTANT or (len(self.entries) == 1 and node.op is not Leaf.NUMBER):
            return leaf_number(node, self.entries[0], self.arguments)
        index = self.program.index_of[node]
        own = ((entry.step.programs[self.phase].nodes[index], entry) for entry in self.entries)
        return np.array([leaf_number(*pair, self.arguments) for pair in own])
