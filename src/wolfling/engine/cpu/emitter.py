"""Turns the operations of a traced graph into LLVM instructions."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from wolfling.engine.program import trace_function
from wolfling.jit.arithmetic import Arithmetic
from wolfling.jit.builder import Register

_ARITHMETIC = {
    operator.add: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", ""),
    operator.and_: ("", "and_"),
    operator.or_: ("", "or_"),
    operator.xor: ("", "xor"),
    operator.lshift: ("", "shl"),
    operator.rshift: ("", "ashr"),
}
_COMPARISONS = {operator.lt: "<", operator.gt: ">", operator.eq: "=="}


class Emitter(Arithmetic):
    """Writes the body of one function."""

    def apply(self, target: Any, *args: Register) -> Register:
        """Emit one of Python's operators, or one of `wolfling.ops`' primitives."""
        if target in _ARITHMETIC:
            return self.binary(*_ARITHMETIC[target], *args)
        if target in _COMPARISONS:
            return self.compare(_COMPARISONS[target], *args)
        if (name := target.__name__) in ("pow", "sqrt"):
            return self.math(name, *args)
        return getattr(self, {"neg": "negative", "abs": "magnitude"}.get(name, name))(*args)

    def sign(self, x: Register) -> Register:
        return self.where(self.compare("==", x, 0), 0, self.math("copysign", 1, x))

    def evaluate(
        self, node: Any, known: dict[Node, Register], fetch: Callable[[Node], Register]
    ) -> Register:
        """Emit `node` and all that it needs. `fetch` supplies a node's value, or gives None."""
        if not isinstance(node, Node):
            return node
        if node not in known:
            known[node] = fetch(node)
        if known[node] is None:
            fused = _as_multiply_add(node)
            args = [self.evaluate(arg, known, fetch) for arg in fused or node.args]
            known[node] = self.multiply_add(*args) if fused else self.apply(node.target, *args)
        return known[node]

    def inline(self, function: Any, *args: Register) -> Register:
        """Emit a function that is written in `wolfling.ops`."""
        inputs, output = trace_function(function, len(args))
        return self.evaluate(output, dict(zip(inputs, args, strict=True)), lambda node: None)


def _as_multiply_add(node: Node) -> tuple[Any, ...]:
    """The three operands of a sum that is the only use of a product, or else nothing.

    Deciding this from the graph, not in LLVM, makes a value the same in every pass that needs it.
    """
    if node.target is operator.add:
        for product, addend in (node.args[::-1], node.args):
            if (
                isinstance(product, Node)
                and product.target is operator.mul
                and len(product.users) == 1
                and product.meta.get("field", True)
            ):
                return (*product.args, addend)
    return ()
