"""Splits a program into passes over memory.

A separable program is one pass. A reduction, or a call that takes whole tensors, ends a pass,
and what depends on it runs in the next. A later pass recomputes what it needs from tensors that
are in memory anyway. Only a value that would otherwise be lost, overwritten or rounded, goes to
scratch memory.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch.fx import Node

from wolfling.engine.program import REDUCTIONS, Program, is_barrier, is_call, is_field


@dataclass(frozen=True, eq=False)
class Pass:
    """One sweep over the weights. A place is the name of a stored tensor or of scratch memory.

    Attributes:
        scalars: The per-tensor values that become known as the pass begins, in order.
        scalar_stores: Those of them that are state, by name.
        loads: The place of each value that is in memory as the pass begins.
        stores: The value that each place receives.
        reductions: What the pass accumulates for the next.
        calls: What runs on whole tensors after the pass, with the place of each argument.
    """

    scalars: list[Node]
    scalar_stores: dict[str, Node]
    loads: dict[Node, str]
    stores: dict[str, Node]
    reductions: list[Node]
    calls: list[tuple[Node, dict[Node, str]]]


def scratch(node: Node) -> str:
    return f"scratch {node.name}"


def result(call: Node) -> str:
    return f"result {call.name}"


def split(program: Program) -> list[Pass]:
    nodes = [node for node in program.graph.nodes if node.op != "output"]
    level: dict[Node, int] = {}
    for node in nodes:
        level[node] = max(map(level.__getitem__, node.all_input_nodes), default=0) + is_barrier(
            node
        )
    final = dict(program.assignments)
    assigned = {node for _, node in program.assignments}
    held = {node: name for name, node in program.inputs.items() if is_field(node)}

    passes = []
    for now in range(max(level.values()) + 1):
        due = {
            name: node
            for name, node in program.assignments
            if level[node] == now and (node is final[name] or name not in program.formats)
        }
        stores = {name: node for name, node in due.items() if is_field(node)}
        barriers = [node for node in nodes if is_barrier(node) and level[node] == now + 1]
        calls = list(filter(is_call, barriers))

        after = {node: place for node, place in held.items() if place not in stores}
        after |= {node: name for name, node in stores.items() if name not in program.formats}
        later = [node for node in final.values() if level[node] > now]
        later += _fields(node for node in nodes if is_barrier(node) and level[node] > now + 1)
        # A call takes its arguments at working precision, which a small format is not.
        spills = [
            node for node in _fields(calls) if node not in after or after[node] in program.formats
        ]
        after |= {node: scratch(node) for node in spills}
        fixed = {node for node in assigned | held.keys() if level[node] <= now}
        spills += _lost(later, after, fixed)
        after |= {node: scratch(node) for node in spills}

        passes.append(
            Pass(
                scalars=[node for node in nodes if level[node] == now and not is_field(node)],
                scalar_stores={name: node for name, node in due.items() if not is_field(node)},
                loads=held,
                stores=stores | {scratch(node): node for node in spills},
                reductions=[node for node in barriers if node.target in REDUCTIONS],
                calls=[(call, {node: after[node] for node in _fields([call])}) for call in calls],
            )
        )
        held = after | {call: result(call) for call in calls if is_field(call)}
    return passes


def _fields(users: Iterable[Node]) -> list[Node]:
    return [node for user in users for node in user.all_input_nodes if is_field(node)]


def _lost(wanted: list[Node], held: dict[Node, str], fixed: set[Node]) -> list[Node]:
    """The `fixed` values, which are not to be recomputed, that `wanted` needs and `held` lacks."""
    lost, seen = [], set(held)
    while wanted:
        node = wanted.pop()
        if node in seen or not is_field(node):
            continue
        seen.add(node)
        if node in fixed:
            lost.append(node)
        elif not is_barrier(node):
            wanted += _fields([node])
    return lost
