"""Splits a program into passes over memory.

A separable program is one pass. A barrier ends a pass, and what depends on it runs in the next.
A later pass recomputes what it needs from tensors that are in memory anyway. Only a value that
would otherwise be lost, overwritten or rounded goes to scratch memory.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from wolfling.engine.program import Program
from wolfling.ops.graph import Node
from wolfling.ops.table import Barrier, Leaf

CALLS = (Barrier.CALL_TORCH, Barrier.TOPK_STATS)
"""The barriers that need their operands as complete tensors. The others accumulate as they go."""


@dataclass(frozen=True, eq=False)
class Pass:
    """One trip over the weights. A buffer is a stored tensor or temporary memory, by name.

    Attributes:
        scalars: The per-tensor values that become known as the pass begins, in order.
        scalar_stores: Those of them that are state, by name.
        loads: The buffer of each value that is in memory as the pass begins.
        stores: The value that each buffer receives.
        reductions: What the pass accumulates for the next.
        calls: What runs on complete tensors after the pass, with the buffer of each operand.
    """

    scalars: list[Node]
    scalar_stores: dict[str, Node]
    loads: dict[Node, str]
    stores: dict[str, Node]
    reductions: list[Node]
    calls: list[tuple[Node, dict[Node, str]]]

    @property
    def has_loop(self) -> bool:
        return bool(self.stores or self.reductions)


def scratch(program: Program, node: Node) -> str:
    return f"scratch {program.index_of[node]}"


def result(program: Program, call: Node) -> str:
    return f"result {program.index_of[call]}"


def split(program: Program) -> list[Pass]:
    nodes = program.nodes
    level: dict[Node, int] = {}
    for node in nodes:
        level[node] = max((level[arg] for arg in node.args), default=0) + node.is_barrier
    final = dict(program.assignments)
    assigned = {node for _, node in program.assignments}
    held = {node: node.data for node in nodes if node.op is Leaf.STORED and node.is_field}

    # An assignment is stored as soon as it is known, but never before an earlier one to its name.
    schedule: list[tuple[int, str, Node]] = []
    for name, node in program.assignments:
        if node is final[name] or name not in program.formats:
            earlier = [when for when, other, _ in schedule if other == name]
            schedule.append((max([level[node], *earlier]), name, node))

    passes = []
    for now in range(max(level.values(), default=0) + 1):
        due = {name: node for when, name, node in schedule if when == now}
        stores = {name: node for name, node in due.items() if node.is_field}
        barriers = [node for node in nodes if node.is_barrier and level[node] == now + 1]
        calls = [node for node in barriers if node.op in CALLS]

        after = {node: name for node, name in held.items() if name not in stores}
        after |= {node: name for name, node in stores.items() if name not in program.formats}
        later = [node for when, _, node in schedule if when > now]
        later += _fields(node for node in nodes if node.is_barrier and level[node] > now + 1)
        # A call takes its operands at working precision, which a rounded format is not.
        spills = [n for n in _fields(calls) if n not in after or after[n] in program.formats]
        after |= {node: scratch(program, node) for node in spills}
        fixed = {node for node in assigned | held.keys() if level[node] <= now}
        spills += _lost(later, after, fixed)
        after |= {node: scratch(program, node) for node in spills}

        passes.append(
            Pass(
                scalars=[node for node in nodes if level[node] == now and not node.is_field],
                scalar_stores={name: node for name, node in due.items() if name not in stores},
                loads=held,
                stores=stores | {scratch(program, node): node for node in spills},
                reductions=[node for node in barriers if node.op not in CALLS],
                calls=[(call, {node: after[node] for node in call.fields}) for call in calls],
            )
        )
        held = after | {call: result(program, call) for call in calls if call.is_field}
    return passes


def _fields(users: Iterable[Node]) -> list[Node]:
    return [node for user in users for node in user.fields]


def _lost(wanted: list[Node], held: dict[Node, str], fixed: set[Node]) -> list[Node]:
    """The `fixed` values, which are not to be recomputed, that `wanted` needs and `held` lacks."""
    lost, seen = [], set(held)
    while wanted:
        node = wanted.pop()
        if node in seen or not node.is_field:
            continue
        seen.add(node)
        if node in fixed:
            lost.append(node)
        elif not node.is_barrier:
            wanted += node.fields
    return lost
