"""Writes the machine code of a program: one function for each pass, over a table of tensors.

`pass<i>(args)` first works out each tensor's scalars, in double precision. It then shares out the
tensors' entries, laid end to end, among torch's threads. Tensors are divided into chunks at fixed
indices and each chunk keeps its own partial sums, so no result depends on the number of threads.
"""

import ctypes
from collections.abc import Callable
from functools import lru_cache

from llvmlite import ir

from wolfling.engine.cpu.reductions import Accumulator
from wolfling.engine.cpu.tables import KernelArgs, Tables, load_fields
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.layout import CHUNK, Buffers, Layout
from wolfling.engine.program import Program
from wolfling.jit import compiler
from wolfling.jit.function import Function
from wolfling.jit.values import F64, I8, POINTER, Value, ceil_div, where
from wolfling.ops.graph import Extent, Node
from wolfling.ops.rendering import Renderer
from wolfling.ops.table import Barrier, Leaf, Part, Primitive


class Kernel:
    """A program's compiled passes. Without a `worker`, they only work out the scalars."""

    def __init__(self, program: Program, buffers: Buffers, worker: type[Worker] | None) -> None:
        self.layout = Layout(program, buffers)
        compiled = compiler.Compiled(write_module(self.layout, worker), light=True)
        self.functions = [
            compiled.function(f"pass{number}", ctypes.c_void_p)
            for number in range(len(self.layout.passes))
        ]


compile_program: Callable[..., Kernel] = lru_cache(maxsize=1024)(Kernel)


def write_module(layout: Layout, worker: type[Worker] | None = Worker) -> ir.Module:
    module = ir.Module()
    for number, one in enumerate(layout.passes):
        loops = worker(module, layout, number) if worker and one.has_loop else None
        _write_pass(module, layout, number, loops)
    return module


def _write_pass(module: ir.Module, layout: Layout, number: int, worker: Worker | None) -> None:
    f = Function(module, f"pass{number}", POINTER)
    (pointer,) = f.args
    args, entries = load_fields(f, pointer, KernelArgs), f.variable(0)
    with f.loop(args.first, args.stop) as tensor:
        tables, is_chosen = Tables(f, layout, args, tensor), f.get(args.chosen, I8, tensor) != 0
        size = where(is_chosen, tables.header("count"), 0)
        tables.set_scalar("size", size)
        tables.set_scalar("first entry", entries.value)
        entries.value += size
        with f.if_then(is_chosen):
            _write_scalars(tables, number)
    if worker and worker.is_serial:
        f.call(worker.f, 0, entries.value, pointer)
    elif worker:
        f.share_out(worker.f, entries.value, args.grain, pointer)
    f.finish()


def _write_scalars(tables: Tables, number: int) -> None:
    """Fill in one tensor's scalars that become known as a pass begins, and store its state's."""
    f, layout = tables.f, tables.layout
    renderer, known = Renderer(f, {Extent.SCALAR: F64}, uses={}), dict[Node, Value]()
    computed = {node for node in layout.prologues[number] if isinstance(node.op, Primitive)}

    def evaluate(node: Node) -> Value:
        return renderer.evaluate(
            node, Extent.SCALAR, known, lambda arg: None if arg in computed else tables.scalar(arg)
        )

    for node in layout.prologues[number]:
        value = evaluate(node) if node in computed else _fetch(tables, node)
        if value is not None:
            tables.set_scalar(node, value)
    for name, node in layout.passes[number].scalar_stores.items():
        f.put(evaluate(node).to(tables.element(name)), tables.address(name))


def _fetch(tables: Tables, node: Node) -> Value | None:
    """Return a scalar that is not arithmetic, or None if Python puts it in the table."""
    if node.op is Barrier.DOT:
        return _total(tables, node)[0]
    if node.op is Part.ITEM and node.args[0].op is Barrier.PEAK:
        return _total(tables, node.args[0])[node.data]
    if node.op is Leaf.OPTION:
        return tables.f.get(tables.address("options"), F64, node.data)
    if node.op is Leaf.STORED and node.data in tables.layout.dtypes:
        return tables.f.get(tables.address(node.data), tables.element(node.data))
    return None


def _total(tables: Tables, reduction: Node) -> list[Value]:
    """Merge the chunks' shares in a reduction, in their order."""
    f, total = tables.f, Accumulator(tables.f, reduction.op, F64)
    with f.loop(0, ceil_div(tables.header("count"), CHUNK)) as chunk:
        parts = range(len(total.parts))
        total.merge([f.get(tables.partial(chunk, reduction, part), F64) for part in parts])
    return total.result()
