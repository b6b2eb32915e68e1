"""Runs a program as torch's multi-tensor operations, if they cover all of its arithmetic.

Sums of products become single calls such as `addcmul`, and a call works in place wherever nothing
needs its first operand again. So a rule costs about as many calls as torch's own version of it.
"""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from wolfling._compat.tensors import foreach
from wolfling.engine.formats import working_dtype
from wolfling.engine.in_torch.scalars import Scalars
from wolfling.engine.program import Program
from wolfling.ops import table
from wolfling.ops.graph import Node
from wolfling.ops.table import REAL, Leaf

_BINARY = {table.ADD: "add", table.SUB: "sub", table.MUL: "mul", table.DIV: "div"}
_UNARY = {table.NEG: "neg", table.ABS: "abs", table.SQRT: "sqrt"}
_BOUNDS = {table.MINIMUM: ("clamp_max", np.inf), table.MAXIMUM: ("clamp_min", -np.inf)}


@dataclass(frozen=True)
class ForeachCall:
    """`result = foreach(name)(*fields, scalar)`, with nodes by their indices in the program."""

    name: str
    result: int
    fields: tuple[int, ...]
    scalar: int | None = None
    in_place: bool = False


class _UnsupportedError(Exception):
    pass


@lru_cache(maxsize=256)
def calls_of(program: Program) -> list[ForeachCall] | None:
    """Return the calls that make up a program, or None if it needs more than they can do."""
    if program.formats or program.has_barriers:
        return None
    final = {name: node for name, node in dict(program.assignments).items() if node.is_field}
    uses = Counter([arg for node in program.nodes for arg in node.args] + list(final.values()))
    needed, calls = set(final.values()), []
    try:
        for node in reversed(program.nodes):
            if node in needed and node.op is not Leaf.STORED:
                for name, fields, scalar in reversed(_select(node, uses)):
                    is_last_use = fields[0] is node or fields[0] not in needed
                    is_writable = fields[0].op is not Leaf.STORED or fields[0].data in final
                    indices = tuple(program.index_of[field] for field in fields)
                    factor = program.index_of[scalar] if scalar else None
                    in_place = is_last_use and is_writable
                    calls.append(
                        ForeachCall(name, program.index_of[node], indices, factor, in_place)
                    )
                    needed.update(field for field in fields if field is not node)
    except _UnsupportedError:
        return None
    return calls[::-1]


Choice = tuple[str, tuple[Node, ...], Node | None]


def _select(node: Node, uses: Counter[Node]) -> list[Choice]:
    """Choose the calls for one node. A second one goes on from the first's result."""
    op, fields = node.op, tuple(node.fields)
    scalar = next((arg for arg in node.args if not arg.is_field), None)
    if node.kind is not REAL:
        raise _UnsupportedError
    if op in _UNARY:
        return [(_UNARY[op], fields, None)]
    if op is table.ADD and not scalar and (choices := _decayed_sum(node, uses)):
        return choices
    if op is table.ADD and not scalar:
        fused = (_fused_sum(x, term, uses) for x, term in (fields, fields[::-1]))
        return [next(filter(None, fused), ("add", fields, None))]
    if op in _BINARY and (node.args[0].is_field or op in (table.ADD, table.MUL)):
        return [(_BINARY[op], fields, scalar)]
    if op in (table.SUB, table.DIV):
        first, second = ("neg", "add") if op is table.SUB else ("reciprocal", "mul")
        return [(first, fields, None), (second, (node,), scalar)]
    if op in _BOUNDS and scalar is node.args[1]:
        return [(_BOUNDS[op][0], fields, scalar)]
    raise _UnsupportedError


def _scaled(product: Node, uses: Counter[Node]) -> tuple[Node, Node] | None:
    """Match `c·y`, if nothing else needs it."""
    if product.op is not table.MUL or uses[product] > 1 or len(product.fields) != 1:
        return None
    return product.fields[0], next(arg for arg in product.args if not arg.is_field)


def _decayed_sum(node: Node, uses: Counter[Node]) -> list[Choice] | None:
    """Match `x + (move − c·x)`, which is decoupled weight decay."""
    x, term = node.args
    if term.op is not table.SUB or uses[term] > 1 or len(term.fields) < 2:
        return None
    move, decay = term.args[0], _scaled(term.args[1], uses)
    if not decay or decay[0] is not x:
        return None
    name, fields, factor = _fused_sum(x, move, uses) or ("add", (x, move), None)
    return [("shrink", (x,), decay[1]), (name, (node, *fields[1:]), factor)]


def _fused_sum(x: Node, term: Node, uses: Counter[Node]) -> Choice | None:
    """Match `x + c·(y − x)`, `x + c·y·z`, `x + c·y/z` or `x + c·y`."""
    if found := _scaled(term, uses):
        y, factor = found
        if y.op is table.SUB and uses[y] == 1 and y.args[1] is x and y.args[0].is_field:
            return "lerp", (x, y.args[0]), factor
        return "add_scaled", (x, y), factor
    is_pair = term.op in (table.MUL, table.DIV) and uses[term] == 1 and len(term.fields) == 2
    if is_pair and (found := _scaled(term.args[0], uses)):
        return (
            "addcmul" if term.op is table.MUL else "addcdiv",
            (x, found[0], term.args[1]),
            found[1],
        )
    return None


def run(calls: list[ForeachCall], scalars: Scalars, tensors: dict[str, list[Tensor]]) -> None:
    """Update the tensors, which are listed under the program's names for them."""
    program, working = scalars.program, working_dtype(scalars.program.dtype)
    values = {
        index: tensors[node.data]
        for index, node in enumerate(program.nodes)
        if node.op is Leaf.STORED and node.is_field
    }
    last_use = {index: call for call in calls for index in call.fields}
    final = {
        n: program.index_of[node] for n, node in dict(program.assignments).items() if node.is_field
    }
    for call in calls:
        scalar = (
            None if call.scalar is None else scalars.operand(program.nodes[call.scalar], working)
        )
        values[call.result] = _make(call, [values[index] for index in call.fields], scalar)
        for index in set(call.fields) - {call.result, *final.values()}:
            if last_use[index] is call:
                del values[index]
    moved = {
        name: values[index] for name, index in final.items() if values[index] is not tensors[name]
    }
    for name, value in moved.items():
        if any(value is tensors[other] for other in moved):  # It is about to be overwritten.
            moved[name] = foreach("mul")(value, 1.0)
    for name, value in moved.items():
        foreach("copy_")(tensors[name], value)


def _make(call: ForeachCall, lists: list[Any], scalar: Any) -> list[Tensor]:
    name, options = call.name, {}
    if scalar is not None:
        for bound, limit in _BOUNDS.values():
            scalar = np.where(np.isnan(scalar), limit, scalar) if name == bound else scalar
        scalar = scalar.tolist()
    if name == "shrink":
        name, lists = "mul", [*lists, np.subtract(1, scalar).tolist()]
    elif name == "add_scaled":
        name = "add"
        if isinstance(scalar, list):
            lists = [lists[0], foreach("mul")(lists[1], scalar)]
        else:
            options["alpha"] = scalar
    elif scalar is not None:
        lists = [*lists, scalar]
    result = foreach(name + "_" * call.in_place)(*lists, **options)
    return lists[0] if call.in_place else list(result)
