"""Renders graphs of primitives as LLVM instructions. In `ops`, only this needs llvmlite."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from llvmlite import ir

from wolfling.jit import elementary, values
from wolfling.jit.function import Function
from wolfling.jit.values import I1, I32, I64, Value, shaped_like
from wolfling.ops import table
from wolfling.ops.graph import Extent, Node, in_order
from wolfling.ops.table import BOOL, INT, REAL, Kind, Leaf, Primitive
from wolfling.ops.tracing import Traced

FORMS: dict[Primitive, Callable[..., Value]] = {
    table.ADD: operator.add,
    table.SUB: operator.sub,
    table.MUL: operator.mul,
    table.DIV: operator.truediv,
    table.AND: operator.and_,
    table.OR: operator.or_,
    table.XOR: operator.xor,
    table.SHIFT_LEFT: operator.lshift,
    table.SHIFT_RIGHT: operator.rshift,
    table.LESS: operator.lt,
    table.AT_MOST: operator.le,
    table.EQUAL: operator.eq,
    table.NEG: operator.neg,
    table.NOT: operator.invert,
    table.ABS: abs,
    table.MINIMUM: values.minimum,
    table.MAXIMUM: values.maximum,
    table.WHERE: values.where,
    table.POW: lambda x, exponent: x.math("pow", exponent),
    table.SQRT: lambda x: x.math("sqrt"),
    table.CBRT: elementary.cbrt,
    table.EXP2: elementary.exp2,
    table.LOG2: elementary.log2,
    table.TO_BITS: elementary.to_bits,
    table.FROM_BITS: elementary.from_bits,
    table.TO_COUNT: lambda x: x.to(I64).to(I32) & (2**31 - 1),
}
"""Each primitive's form on values of one type."""


class Renderer:
    """Writes nodes into a function.

    Args:
        real: The type of a real number of each extent, such as a vector for a field.
        uses: How often each node is an operand. A product with one use is fused into its sum.
            Deciding this from the graph, not in LLVM, makes a value the same in every pass.
    """

    def __init__(
        self, function: Function, real: Mapping[Extent, ir.Type], uses: Mapping[Node, int]
    ) -> None:
        self.function, self.real, self.uses = function, real, uses

    def type_of(self, kind: Kind, extent: Extent) -> ir.Type:
        real = self.real[extent]
        return real if kind is REAL else shaped_like(real, I32 if kind is INT else I1)

    def evaluate(
        self,
        node: Node,
        extent: Extent,
        known: dict[Node, Value],
        fetch: Callable[[Node], Value | None] = lambda node: None,
    ) -> Value:
        """Write a node as an operand of some extent.

        Args:
            known: The nodes that have been written. The new ones are added.
            fetch: Gives the value of a node that is not to be computed, such as a leaf.
        """
        kind = self.type_of(node.kind, extent)
        if node.op is Leaf.CONSTANT:
            return self.function.convert(node.data, kind)
        if node not in known:
            value = fetch(node)
            if value is None:
                assert isinstance(node.op, Primitive), f"failed to render {node.op}"
                fused = self._as_multiply_add(node)
                args = [self.evaluate(arg, node.extent, known, fetch) for arg in fused or node.args]
                value = values.fma(*args) if fused else FORMS[node.op](*args)
            known[node] = value.to(self.type_of(node.kind, node.extent))
        return known[node].to(kind)

    def _as_multiply_add(self, node: Node) -> tuple[Node, ...]:
        """The three operands of a sum that is the only use of a product, or else nothing."""
        for product, addend in (node.args[::-1], node.args) if node.op is table.ADD else ():
            if product.op is table.MUL and product.is_field and self.uses.get(product) == 1:
                return (*product.args, addend)
        return ()


def render(function: Function, formula: Callable[..., Any], *args: Value) -> Value:
    """Write `formula(*args)`, which is code in `ops`, such as `lambda x, b: maximum(x + b, 0)`.

    The first argument is a real scalar or vector, and the others are brought to its precision and
    its lanes.
    """
    kinds = [BOOL if arg.element == I1 else INT if arg.is_integer else REAL for arg in args]
    leaves = [Node(Leaf.ARGUMENT, kind=kind, extent=Extent.FIELD) for kind in kinds]
    result = formula(*map(Traced, leaves))
    if not isinstance(result, Traced):
        return function.convert(result, args[0].type)
    uses = Counter(arg for node in in_order([result.node]) for arg in node.args)
    renderer = Renderer(function, dict.fromkeys(Extent, args[0].type), uses)
    return renderer.evaluate(result.node, Extent.FIELD, dict(zip(leaves, args, strict=True)))
