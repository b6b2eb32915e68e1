"""Writes a program of one pass as Triton source.

Each instance of the kernel takes one chunk, as rows of one block each. It finds its tensor's
addresses and scalars in the same tables that the CPU kernels read.
"""

import numpy as np
import torch

from wolfling.engine.formats import BLOCK, scales_of
from wolfling.engine.layout import CHUNK, Layout
from wolfling.ops.graph import Extent, Node
from wolfling.ops.table import BOOL, INT, REAL, Leaf, Part, Primitive

_BUFFER_TYPES = {
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",
    torch.int8: "tl.int8",
}
_KIND_TYPES = {REAL: "tl.float32", INT: "tl.int32", BOOL: "tl.int1"}
_MODULE = """
@triton.jit
def step(owners, table, scalars):
    tensor = tl.load(owners + tl.program_id(0))
    table += tensor * {words}
    scalars += tensor * {scalars}
    start = (tl.program_id(0) - {first_chunk}) * {chunk}
    left = tl.minimum({size}.to(tl.int64) - start, {chunk}).to(tl.int32)
    if (left == {chunk}) & (({addresses}) % 16 == 0):
        run_chunk(table, scalars, start, left, True)
    elif left > 0:
        run_chunk(table, scalars, start, left, False)


@triton.jit
def run_chunk(table, scalars, start, left, WIDE: tl.constexpr):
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


@triton.jit
def power(x, y):
    x, y = tl.broadcast(x, y)
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    is_integer, is_even = tl.floor(y) == y, tl.floor(y / 2) == y / 2
    signed = tl.where(is_integer & ~is_even & (x.to(tl.int32, bitcast=True) < 0), size * -1, size)
    return tl.where((x < 0) & (x > float("-inf")) & ~is_integer, float("nan"), signed)
"""


def write_source(layout: Layout) -> str:
    """Return a module, less its imports, that defines `step(owners, table, scalars)`."""
    writer = _Writer(layout)
    return _MODULE.format(
        words=len(layout.addresses),
        scalars=len(layout.scalars),
        first_chunk=writer.word("first chunk"),
        size=writer.scalar("size"),
        addresses=" | ".join(map(writer.word, writer.pointers)),
        body="\n    ".join(writer.lines),
        chunk=CHUNK,
        block=BLOCK,
    )


class _Writer:
    """The lines of `run_chunk`. Each method returns the text of the value that it has written."""

    def __init__(self, layout: Layout) -> None:
        self.layout, (self.body,) = layout, layout.bodies
        self.lines: list[str] = []
        self.pointers: dict[str, str] = {}
        self.known: dict[Node, str] = {}
        codes = [self.evaluate(store.code) for store in self.body.stores]
        # Other threads of this instance may have yet to load a block's old scale.
        self.lines.append("tl.debug_barrier()")
        for store, code in zip(self.body.stores, codes, strict=True):
            kind, pointer = _BUFFER_TYPES[layout.dtypes[store.buffer]], self.pointer(store.buffer)
            self.lines.append(f"tl.store({pointer}, {code}.to({kind}), inside)")
            if store.scale:
                scales = self.scales(scales_of(store.buffer))
                self.lines.append(f"tl.store({scales}, {self.known[store.scale]}, begun)")

    def let(self, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def word(self, column: str) -> str:
        return f"tl.load(table + {self.layout.addresses[column]})"

    def scalar(self, column: Node | str) -> str:
        return f"tl.load(scalars + {self.layout.scalars[column]})"

    def pointer(self, buffer: str) -> str:
        if buffer not in self.pointers:
            first = (
                f"pointer({self.word(buffer)}, {_BUFFER_TYPES[self.layout.dtypes[buffer]]}, WIDE)"
            )
            self.pointers[buffer] = self.let(f"{first} + start + index")
        return self.pointers[buffer]

    def scales(self, buffer: str) -> str:
        return f"pointer({self.word(buffer)}, tl.float32, False) + start // {BLOCK} + rows"

    def evaluate(self, node: Node) -> str:
        if node in self.body.decoded:
            return self.evaluate(self.body.decoded[node])
        if node not in self.known:
            self.known[node] = self.let(self.render(node))
        return self.known[node]

    def render(self, node: Node) -> str:
        kind = _KIND_TYPES[node.kind]
        if node.op is Leaf.CONSTANT:
            if node.kind is not REAL:
                return f"tl.full([], {int(node.data)}, {kind})"
            with np.errstate(over="ignore"):  # By its bits, as Triton would widen some literals.
                bits = np.float32(node.data).view(np.int32)
            return f"tl.full([], {bits}, tl.int32).to({kind}, bitcast=True)"
        if node.extent is Extent.SCALAR and node.kind is BOOL:
            return f"{self.scalar(node)}.to(tl.int32) + tl.zeros_like(index) != 0"
        if node.extent is Extent.SCALAR:
            return f"{self.scalar(node)}.to({kind})"
        if node.op is Leaf.INDEX:
            return "start.to(tl.int32) + index"
        if node.op is Leaf.LOAD and node.is_field:
            return f"tl.load({self.pointer(node.data)}, inside, 0).to({kind})"
        if node.op is Leaf.LOAD:
            return f"tl.load({self.scales(node.data)}, begun, 1)"
        args = [self.evaluate(arg) for arg in node.args]
        if node.op is Part.BLOCK_PEAK:
            counts = f"inside & ({args[0]} > 0) & ({args[0]} < float('inf'))"
            return f"tl.max(tl.where({counts}, {args[0]}, 0), 1)[:, None]"
        assert isinstance(node.op, Primitive), f"failed to render {node.op}"
        return node.op.triton.format(*args)
