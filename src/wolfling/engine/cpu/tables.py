"""A CPU kernel's one argument, and the instructions that read the tables behind it."""

from enum import IntEnum
from typing import Any

import torch
from llvmlite import ir
from torch.fx import Node

from wolfling.engine.cpu.emitter import Emitter
from wolfling.engine.layout import CHUNK, Layout
from wolfling.jit.builder import F16, F32, F64, I8, I16, I64, POINTER, Register

ELEMENTS = {
    torch.float64: F64,
    torch.float32: F32,
    torch.float16: F16,
    torch.bfloat16: I16,
    torch.int8: I8,
}


class Job(IntEnum):
    """The 64-bit words of a kernel's one argument."""

    TABLE = 0  # int64 [row, tensor]: `Layout.rows`
    SCALARS = 1  # float64 [tensor, scalar]: `Layout.scalars`
    PARTIALS = 2  # float64 [chunk, part of a reduction]: `Layout.partials`
    OPTIONS = 3  # float64: the recipe's variables
    TENSORS = 4
    ENTRIES = 5
    GRAIN = 6  # `threads.grain`


class TableReader(Emitter):
    """A function whose last argument is a job."""

    def __init__(self, module: ir.Module, name: str, layout: Layout, *args: ir.Type) -> None:
        super().__init__(module, name, *args, POINTER)
        self.layout, self.program, self.job = layout, layout.program, self.args[-1]
        self.words = {
            word: self.get(self.job, POINTER if word < Job.TENSORS else I64, word) for word in Job
        }
        self.tensor: Register = None

    def cell(self, row: str) -> Register:
        index = self.mul(self.words[Job.TENSORS], I64(self.layout.rows[row]))
        kind = POINTER if row in self.layout.places else I64
        return self.get(self.words[Job.TABLE], kind, self.add(index, self.tensor))

    def scalar(self, node: Node) -> Register:
        return self.entry(Job.SCALARS, self.tensor, self.layout.scalars, node)

    def partial(self, chunk: Register, node: Node, part: int) -> Register:
        row = self.add(self.cell("first chunk"), chunk)
        return self.entry(Job.PARTIALS, row, self.layout.partials, (node, part))

    def entry(self, word: Job, row: Register, columns: dict[Any, int], key: Any) -> Register:
        index = self.add(self.mul(row, I64(len(columns))), I64(columns[key]))
        return self.at(self.words[word], F64, index)

    def chunks_before(self, entry: Register) -> Register:
        return self.sdiv(self.add(entry, I64(CHUNK - 1)), I64(CHUNK))

    def element(self, place: str) -> ir.Type:
        return ELEMENTS[self.layout.places[place]]
