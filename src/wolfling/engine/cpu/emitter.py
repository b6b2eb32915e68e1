"""Renders a graph's primitives as LLVM instructions, and reads the tables behind a kernel's job."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from llvmlite import ir

from wolfling.engine.layout import CHUNK, Layout
from wolfling.jit.arithmetic import Arithmetic
from wolfling.jit.builder import (
    F16,
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    Register,
    element_of,
    vector,
)
from wolfling.ops import table
from wolfling.ops.graph import Extent, Node
from wolfling.ops.table import BOOL, INT, REAL, Kind, Leaf, Primitive

ELEMENTS = {
    torch.float64: F64,
    torch.float32: F32,
    torch.float16: F16,
    torch.bfloat16: I16,
    torch.int8: I8,
}


class Job(IntEnum):
    """The 64-bit words of a kernel's one argument. `Layout` describes the first four."""

    ADDRESSES = 0
    TEMPORARIES = 1
    SCALARS = 2
    PARTIALS = 3
    CHOSEN = 4  # A byte for each tensor: whether it takes part.
    FINDS = 5  # For `ops.collect`: an int64 count, then three float64 for each find.
    ROWS = 6  # For a sparse gradient: the rows that it lists,
    VALUES = 7  # and their values.
    FIRST = 8  # The tensors from this one
    LAST = 9  # to before this one.
    GRAIN = 10  # `threads.grain`
    CAPACITY = 11  # The finds that there is room for.
    ROW_COUNT = 12
    WIDTH = 13  # The entries in a row.


class Emitter(Arithmetic):
    """A function whose last argument is a job.

    Attributes:
        tensor: The row of the tables that is being worked on.
    """

    def __init__(self, module: ir.Module, name: str, layout: Layout, *args: ir.Type) -> None:
        super().__init__(module, name, *args, POINTER)
        self.layout, self.program, self.job = layout, layout.program, self.args[-1]
        self.words = {w: self.get(self.job, POINTER if w < Job.FIRST else I64, w) for w in Job}
        self.tensor: Register = None
        self.uses: Mapping[Node, int] = {}

    # The tables

    def word(self, column: str, kind: ir.Type = POINTER) -> Register:
        """Load a word of the address tables."""
        if column in self.layout.temporaries:
            cell = self.cell(Job.TEMPORARIES, self.tensor, self.layout.temporaries, column)
        else:
            cell = self.cell(Job.ADDRESSES, self.tensor, self.layout.addresses, column)
        return self.get(cell, kind)

    def scalar(self, column: Node | str) -> Register:
        return self.cell(Job.SCALARS, self.tensor, self.layout.scalars, column)

    def whole_number(self, column: str) -> Register:
        return self.convert(self.get(self.scalar(column), F64), I64)

    def partial(self, chunk: Register, node: Node, part: int) -> Register:
        row = self.add(self.word("first chunk", I64), chunk)
        return self.cell(Job.PARTIALS, row, self.layout.partials, (node, part))

    def cell(self, word: Job, row: Register, columns: dict[Any, int], key: Any) -> Register:
        return self.at(self.words[word], I64, self.multiply_add(row, len(columns), columns[key]))

    def chunks_before(self, entry: Register) -> Register:
        return self.sdiv(self.add(entry, I64(CHUNK - 1)), I64(CHUNK))

    def element(self, buffer: str) -> ir.Type:
        return ELEMENTS[self.layout.dtypes[buffer]]

    # The graph

    def type_of(self, kind: Kind, extent: Extent) -> ir.Type:
        """Per-tensor arithmetic is in double precision, and the rest in the working dtype."""
        real = F64 if extent is Extent.SCALAR else ELEMENTS[self.layout.working]
        element = {REAL: real, INT: I32, BOOL: I1}[kind]
        return vector(element) if extent is Extent.FIELD else element

    def evaluate(
        self,
        node: Node,
        extent: Extent,
        known: dict[Node, Register],
        fetch: Callable[[Node], Register | None],
    ) -> Register:
        """Emit a node as an operand of some extent. `fetch` gives what is not to be computed."""
        kind = self.type_of(node.kind, extent)
        if node.op is Leaf.CONSTANT:
            is_single = element_of(kind) == F32
            with np.errstate(over="ignore"):
                return self.convert(float(np.float32(node.data)) if is_single else node.data, kind)
        if node not in known:
            value = fetch(node)
            if value is None:
                assert isinstance(node.op, Primitive), f"failed to render {node.op}"
                fused = self._as_multiply_add(node)
                args = [self.evaluate(arg, node.extent, known, fetch) for arg in fused or node.args]
                value = self.multiply_add(*args) if fused else node.op.llvm(self, *args)
            known[node] = self.convert(value, self.type_of(node.kind, node.extent))
        return self.convert(known[node], kind)

    def _as_multiply_add(self, node: Node) -> tuple[Node, ...]:
        """The three operands of a sum that is the only use of a product, or else nothing.

        Deciding this from the graph, not in LLVM, makes a value the same in every pass.
        """
        for product, addend in (node.args[::-1], node.args) if node.op is table.ADD else ():
            if product.op is table.MUL and product.is_field and self.uses.get(product) == 1:
                return (*product.args, addend)
        return ()
