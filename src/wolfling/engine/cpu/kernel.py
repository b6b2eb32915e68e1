"""Writes the machine code of a program: one function for each pass, over a table of tensors.

`pass<i>(job)` first works out each tensor's scalars, in double precision. It then shares out the
tensors' entries, laid end to end, among torch's threads. Tensors are divided into chunks at fixed
places and each chunk keeps its own partial sums, so no result depends on the number of threads.
"""

import ctypes
from collections.abc import Callable
from functools import lru_cache

from llvmlite import ir

from wolfling.engine.cpu.emitter import Emitter, Job
from wolfling.engine.cpu.reductions import Accumulator
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.layout import Buffers, Layout
from wolfling.engine.program import Program
from wolfling.jit import compiler
from wolfling.jit.builder import F64, I8, I64, Register
from wolfling.ops.graph import Extent, Node
from wolfling.ops.table import Barrier, Leaf, Part, Primitive


class Kernel:
    """A program's compiled passes. Without a `worker`, they only work out the scalars."""

    def __init__(self, program: Program, buffers: Buffers, worker: type[Worker] | None) -> None:
        self.layout = Layout(program, buffers)
        self._compiled = compiler.Compiled(write_module(self.layout, worker))
        self.functions = [
            self._compiled.function(f"pass{number}", ctypes.c_void_p)
            for number in range(len(self.layout.passes))
        ]


compile_program: Callable[..., Kernel] = lru_cache(maxsize=256)(Kernel)


def write_module(layout: Layout, worker: type[Worker] | None = Worker) -> ir.Module:
    module = ir.Module()
    for number, sweep in enumerate(layout.passes):
        loops = worker(module, layout, number) if worker and sweep.has_loop else None
        _Prologue(module, layout, number, loops)
    return module


class _Prologue(Emitter):
    """`pass(job)`: each tensor's scalars, then the workers."""

    def __init__(
        self, module: ir.Module, layout: Layout, number: int, worker: Worker | None
    ) -> None:
        super().__init__(module, f"pass{number}", layout)
        total = self.variable(I64)
        self.put(I64(0), total)
        with self.loop(self.words[Job.FIRST], self.words[Job.LAST]) as self.tensor:
            is_chosen = self.compare("!=", self.get(self.words[Job.CHOSEN], I8, self.tensor), 0)
            size, first = (
                self.select(is_chosen, self.word("count", I64), I64(0)),
                self.get(total, I64),
            )
            self.put(self.convert(size, F64), self.scalar("size"))
            self.put(self.convert(first, F64), self.scalar("first entry"))
            self.put(self.add(first, size), total)
            with self.if_then(is_chosen):
                self.emit_scalars(number)
        if worker:
            grain = I64(0) if worker.is_serial else self.words[Job.GRAIN]
            self.share_out(worker.function, self.get(total, I64), grain, self.job)
        self.ret_void()

    def emit_scalars(self, number: int) -> None:
        for node in self.layout.prologues[number]:
            if (value := self.compute(node)) is not None:
                self.put(self.convert(value, F64), self.scalar(node))
        for name, node in self.layout.passes[number].scalar_stores.items():
            self.put(self.convert(self.operand(node), self.element(name)), self.word(name))

    def operand(self, node: Node, computing: Node | None = None) -> Register:
        def fetch(wanted: Node) -> Register | None:
            return None if wanted is computing else self.get(self.scalar(wanted), F64)

        return self.evaluate(node, Extent.SCALAR, {}, fetch)

    def compute(self, node: Node) -> Register | None:
        """Return a scalar's value, or None if it is put in its place from elsewhere."""
        if isinstance(node.op, Primitive):
            return self.operand(node, computing=node)
        if node.op is Barrier.DOT:
            return self.reduce(node)[0]
        if node.op is Part.ITEM and node.args[0].op is Barrier.PEAK:
            return self.reduce(node.args[0])[node.data]
        if node.op is Leaf.OPTION:
            return self.get(self.word("options"), F64, node.data)
        if node.op is Leaf.STORED and node.data in self.layout.dtypes:
            return self.get(self.word(node.data), self.element(node.data))
        return None

    def reduce(self, node: Node) -> list[Register]:
        total = Accumulator(self, node.op, F64)
        with self.loop(0, self.chunks_before(self.word("count", I64))) as chunk:
            parts = range(len(total.parts))
            total.merge([self.get(self.partial(chunk, node, part), F64) for part in parts])
        return total.folded()
