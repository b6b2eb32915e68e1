"""Writes the machine code of a program: one function for each pass, over a table of tensors.

`pass<i>(job)` first works out each tensor's scalars, in double precision. It then shares out the
tensors' entries, laid end to end, among torch's threads. Tensors are cut into chunks at fixed
places and each chunk keeps its own partial sums, so no result depends on the number of threads.
"""

import ctypes
import operator
from functools import lru_cache
from typing import cast

from llvmlite import ir
from torch.fx import Node

from wolfling.engine.cpu.reductions import Accumulator
from wolfling.engine.cpu.tables import Job, TableReader
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.layout import Layout
from wolfling.engine.passes import Pass
from wolfling.engine.program import REDUCTIONS, Program, is_call
from wolfling.jit import compiler
from wolfling.jit.builder import F64, Register


class Kernel:
    """A program's compiled passes."""

    def __init__(self, program: Program) -> None:
        self.layout = Layout(program)
        self._compiled = compiler.Compiled(write_module(self.layout))
        self.functions = [
            self._compiled.function(f"pass{number}", ctypes.c_void_p)
            for number in range(len(self.layout.passes))
        ]


compile_program = lru_cache(maxsize=256)(Kernel)


def write_module(layout: Layout) -> ir.Module:
    module = ir.Module()
    for number, sweep in enumerate(layout.passes):
        worker = Worker(module, f"work{number}", layout, sweep)
        _Prologue(module, f"pass{number}", layout, sweep, worker.function)
    return module


class _Prologue(TableReader):
    """`pass(job)`: each tensor's scalars, then the workers."""

    def __init__(
        self, module: ir.Module, name: str, layout: Layout, sweep: Pass, worker: ir.Function
    ) -> None:
        super().__init__(module, name, layout)
        with self.loop(0, self.words[Job.TENSORS]) as self.tensor:
            for node in sweep.scalars:
                if (value := self.compute(node)) is not None:
                    self.put(self.convert(value, F64), self.scalar(node))
            for place, node in sweep.scalar_stores.items():
                value = self.convert(self.get(self.scalar(node), F64), self.element(place))
                self.put(value, self.cell(place))
        self.share_out(worker, self.words[Job.ENTRIES], self.words[Job.GRAIN], self.job)
        self.ret_void()

    def compute(self, node: Node) -> Register | None:
        """Return a scalar's value, or None if Python looks after it."""
        name, variables = str(node.target), self.program.recipe.variables
        if is_call(node) or node.target is operator.getitem or name == "warm_start":
            return None
        if node.target in REDUCTIONS:
            total = Accumulator(self, node.target, F64)
            with self.loop(0, self.chunks_before(self.cell("count"))) as chunk:
                parts = range(len(total.parts))
                total.merge([self.get(self.partial(chunk, node, part), F64) for part in parts])
            for user in node.users:
                if user.target is operator.getitem:
                    self.put(total.folded()[cast(int, user.args[1])], self.scalar(user))
            return total.folded()[0]
        if node.op != "placeholder":
            args = (self.get(self.scalar(a), F64) if isinstance(a, Node) else a for a in node.args)
            return self.apply(node.target, *args)
        if name in variables:
            return self.get(self.words[Job.OPTIONS], F64, variables.index(name))
        return self.cell(name) if name == "count" else self.get(self.cell(name), self.element(name))
