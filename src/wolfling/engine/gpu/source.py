"""Writes a separable program as Triton source.

Each instance of the kernel takes one chunk, as rows of one block each. It finds its tensor's
addresses and scalars in the same tables that the CPU kernels read.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from wolfling import ops
from wolfling.engine import formats
from wolfling.engine.formats import BLOCK
from wolfling.engine.layout import CHUNK, Layout
from wolfling.engine.program import is_field, trace_function

_TEMPLATES: dict[Any, str] = {
    operator.add: "{0} + {1}",
    operator.sub: "{0} - {1}",
    operator.mul: "{0} * {1}",
    operator.truediv: "tl.div_rn(1.0 * {0}, 1.0 * {1})",
    operator.and_: "{0} & {1}",
    operator.or_: "{0} | {1}",
    operator.xor: "{0} ^ {1}",
    operator.lshift: "{0} << {1}",
    operator.rshift: "{0} >> {1}",
    operator.lt: "{0} < {1}",
    operator.gt: "{0} > {1}",
    operator.eq: "{0} == {1}",
    operator.neg: "-{0}",
    operator.abs: "tl.abs({0})",
    ops.sqrt: "tl.sqrt_rn({0})",
    ops.exp2: "tl.exp2({0})",
    ops.sign: "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
    ops.minimum: "tl.where({1} < {0}, {1}, {0})",
    ops.maximum: "tl.where({1} > {0}, {1}, {0})",
    ops.where: "tl.where({0} != 0, {1}, {2})",
    ops.to_bits: "{0}.to(tl.int32, bitcast=True)",
    ops.from_bits: "{0}.to(tl.float32, bitcast=True)",
}
_TYPES = {
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",
    torch.int8: "tl.int8",
}
_MODULE = """
@triton.jit
def step(owners, table, scalars, tensors):
    tensor = tl.load(owners + tl.program_id(0))
    table += tensor
    start = (tl.program_id(0) - {first_chunk}) * {chunk}
    left = tl.minimum({count} - start, {chunk}).to(tl.int32)
    scalars += tensor * {scalars}
    if (left == {chunk}) & (({addresses}) % 16 == 0):
        sweep(table, scalars, tensors, start, left, True)
    else:
        sweep(table, scalars, tensors, start, left, False)


@triton.jit
def sweep(table, scalars, tensors, start, left, WIDE: tl.constexpr):
    rows = tl.arange(0, {chunk} // {block})[:, None]
    index = rows * {block} + tl.arange(0, {block})[None, :]
    inside, begun = (index < left) | WIDE, rows * {block} < left
    {body}


@triton.jit
def pointer(address, TYPE: tl.constexpr, WIDE: tl.constexpr):
    result = address.to(tl.pointer_type(TYPE))
    if WIDE:
        result = tl.multiple_of(result, 16)
    return result
"""


def write_source(layout: Layout) -> str:
    """Return a module, less its imports, that defines `step(owners, table, scalars, tensors)`."""
    writer = _Writer(layout)
    return _MODULE.format(
        first_chunk=writer.cell("first chunk"),
        count=writer.cell("count"),
        addresses=" | ".join(map(writer.cell, writer.pointers)),
        scalars=len(layout.scalars),
        body="\n    ".join(writer.lines),
        chunk=CHUNK,
        block=BLOCK,
    )


class _Writer:
    """The lines of `sweep`. Each method returns the name of the value that it has written."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.formats = layout, layout.program.formats
        (self.sweep,) = layout.passes
        self.lines: list[str] = []
        self.pointers: dict[str, str] = {}
        known: dict[Node, str] = {}
        values = {place: self.evaluate(node, known) for place, node in self.sweep.stores.items()}
        # Other threads of this instance may have yet to load a block's old scale.
        self.lines.append("tl.debug_barrier()")
        for place, value in values.items():
            self.write(place, value)

    def let(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def cell(self, row: str) -> str:
        return f"tl.load(table + tensors * {self.layout.rows[row]})"

    def scalar(self, node: Node) -> str:
        return f"tl.load(scalars + {self.layout.scalars[node]})"

    def pointer(self, place: str) -> str:
        if place not in self.pointers:
            kind = _TYPES[self.layout.places[place]]
            self.pointers[place] = self.let(
                f"pointer({self.cell(place)}, {kind}, WIDE) + start + index"
            )
        return self.pointers[place]

    def scales(self, place: str) -> str:
        cell = self.cell(f"{place}_scale")
        return f"pointer({cell}, tl.float32, False) + start // {BLOCK} + rows"

    def evaluate(self, node: Any, known: dict[Node, str]) -> str:
        if not isinstance(node, Node):
            return f"({node!r})" if math.isfinite(node) else f"float('{node}')"
        if node in known:
            return known[node]
        if node in self.sweep.loads:
            known[node] = self.read(self.sweep.loads[node])
        elif node in self.layout.scalars and not is_field(node):
            known[node] = self.let(f"{self.scalar(node)}.to(tl.float32)")
        else:
            args = [self.evaluate(arg, known) for arg in node.args]
            known[node] = self.let(_TEMPLATES[node.target].format(*args))
        return known[node]

    def inline(self, function: Callable[..., ops.Value], *args: str) -> str:
        inputs, output = trace_function(function, len(args))
        return self.evaluate(output, dict(zip(inputs, args, strict=True)))

    def read(self, place: str) -> str:
        value = self.let(f"tl.load({self.pointer(place)}, inside, 0)")
        if (small := self.formats.get(place)) and small.decode:
            scale = self.let(f"tl.load({self.scales(place)}, begun, 1)")
            return self.inline(small.decode, self.let(f"{value}.to(tl.int32)"), scale)
        if self.layout.places[place] == torch.bfloat16:
            return self.inline(ops.from_bits, self.let(f"{value}.to(tl.int32) << 16"))
        return self.let(f"{value}.to(tl.float32)")

    def write(self, place: str, value: str) -> None:
        if small := self.formats.get(place):
            step = self.scalar(dict(self.layout.program.assignments)["step"])
            counters = "start.to(tl.int32) + index", f"({step}.to(tl.int64) % 2**31).to(tl.int32)"
            args = [value, self.inline(formats.noise, *map(self.let, counters))]
            if small.scale:
                size = self.inline(formats.finite_magnitude, value)
                peak = self.let(f"tl.max(tl.where(inside & ({size} > 0), {size}, 0), 1)[:, None]")
                args.append(self.inline(small.scale, peak))
                self.lines.append(f"tl.store({self.scales(place)}, {args[-1]}, begun)")
            value = self.inline(small.encode, *args)
        if (dtype := self.layout.places[place]) == torch.bfloat16:
            value = f"({self.inline(ops.to_bits, value)} >> 16)"
        self.lines.append(f"tl.store({self.pointer(place)}, {value}.to({_TYPES[dtype]}), inside)")
