"""Decides where a long chain of arithmetic is broken into several loops over a block.

A processor overlaps successive turns of a loop only while they fit its window of instructions. If
one turn is a long chain in which each step waits for the last, most of its units stand idle.
"""

from wolfling.engine.lowering import Body
from wolfling.ops import table
from wolfling.ops.graph import Node, in_order
from wolfling.ops.table import REAL, Primitive

_CYCLES = {table.SQRT: 15, table.DIV: 12, table.CBRT: 50, table.EXP2: 40, table.LOG2: 45}
_USUAL_CYCLES = 3
_LONGEST = 100  # Shorter chains gained nothing on Zen 3.
_SEGMENT = 30


def early_values(body: Body) -> list[Node]:
    """Return the values that are each to be worked out for all of a block before the results."""
    nodes = [node for node in in_order(body.results, known=body.decoded) if node.is_field]

    def breaks(most: float) -> tuple[list[Node], int]:
        waits: dict[Node, int] = {}
        found = []
        for node in nodes:
            cycles = _CYCLES.get(node.op, _USUAL_CYCLES) if isinstance(node.op, Primitive) else 0
            waits[node] = cycles + max((waits.get(arg, 0) for arg in node.args), default=0)
            if waits[node] >= most and node.kind is REAL and node not in body.results:
                found.append(node)
                waits[node] = 0
        return found, max(waits.values(), default=0)

    return breaks(_SEGMENT)[0] if breaks(float("inf"))[1] > _LONGEST else []
