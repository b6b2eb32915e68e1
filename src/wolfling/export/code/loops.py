"""The one loop for every elementwise step, gather, scatter and reduction."""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

from wolfling.export.arrays import View
from wolfling.export.code.site import (
    Dims,
    Site,
    StepFunction,
    element_in_registers,
    even_groups,
    is_ragged,
)
from wolfling.export.sizes import hint, is_fixed, product
from wolfling.export.steps import Reduction, Store
from wolfling.jit.values import F32, F64, Operand, Value, ceil_div, fold, minimum, where

_MERGES: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": lambda total, x: where((x > total) | (x != x), x, total),
    "min": lambda total, x: where((x < total) | (x != x), x, total),
}

_MOST_UNROLLED = 32
_LONG_SUM = 8192  # From this many terms, float32 would lose digits.
_ITEM_VECTORS = 256  # About how much is read for each item that threads share out.


def write_loops(f: StepFunction, step: Store) -> None:
    """Loop in the order of the target's memory. Threads share the outer loops, counted as one."""
    target, reduction = step.target, step.aggregate
    assert reduction is None or isinstance(reduction, Reduction)
    order = range(target.rank) if step.shift else target.order()
    dims, views = [dim for dim in order if target.shape[dim] != 1], [target, *step.reads()]
    # A sparse product leaves its channels outermost, and threads must divide those as it does.
    channels = dims[:1] if dims and dims[0] != min(dims) else []
    *outer, inner = even_groups(channels, views) + even_groups(dims[len(channels) :], views) or [()]
    length = f.count(target, inner)

    def finish(site: Site) -> None:
        site.finish(step, _reduce(site, reduction) if reduction else None)

    if step.shift:  # Entries may collide, and then the last must win.
        with f.if_then(f.part == 0), Site(f).each(target, [*outer, inner]) as site:
            finish(site)
        return

    has_lanes = bool(inner) and target.strides[inner[-1]] == 1 and not _is_short(length, f.lanes)
    has_lanes = has_lanes and not (reduction and _has_lanes_inside(reduction, f.lanes))
    terms = hint(product(reduction.operand.shape[reduction.rank :])) if reduction else 1
    piece = max(_ITEM_VECTORS // max(terms, 1), 1) * (f.lanes if has_lanes else 1)
    piece = min(piece, 4 * f.lanes) if channels and len(outer) == 1 else piece
    pieces = ceil_div(length, piece)
    is_small = isinstance(length, int) and length * terms <= 4 * f.lanes
    nested = [outer.pop()] if is_small and len(outer) > 1 + len(channels) else []
    shared = tuple(itertools.chain(*outer))

    rounds: Operand = 1
    if channels:
        by_positions = f.shares_positions(f.size(target.strides[channels[0]]))
        rounds = where(by_positions, f.count(target, channels), 1)
    items = f.count(target, shared) * pieces // rounds
    first, end = f.share(items)
    with f.loop(0, rounds) as turn, f.loop(turn * items + first, turn * items + end) as item:
        index, start = item // pieces, item % pieces * piece
        stop = minimum(start + piece, length)
        with Site(f).at(shared, index).each(target, nested) as site:
            if has_lanes:
                f.each_vector(
                    start,
                    stop,
                    f.lanes,
                    lambda i, mask: finish(site.vector_at(inner, i, mask)),
                    is_ragged(length, f.lanes),
                )
            else:
                with f.loop(start, stop) as i:
                    finish(site.at(inner, i))


def _is_short(length: object, lanes: int) -> bool:
    return isinstance(length, int) and 4 * length <= lanes


def _reduced_groups(reduction: Reduction) -> list[Dims]:
    operand = reduction.operand
    repeating = View(operand.shape, operand.dtype, None, (0,) * operand.rank)
    return even_groups(range(reduction.rank, operand.rank), [repeating, *operand.views()])


def _has_lanes_inside(reduction: Reduction, lanes: int) -> bool:
    """Whether the entries that it reduces are neighbours in memory, and enough to fill vectors."""
    groups = _reduced_groups(reduction)
    if not groups or reduction.operand.natural_order()[-1] not in groups[-1]:
        return False
    length = product(reduction.operand.shape[dim] for dim in groups[-1])
    return not is_fixed(length) or 2 * length >= lanes


def _reduce(site: Site, reduction: Reduction) -> Value:
    f, operand, merge = site.f, reduction.operand, _MERGES[reduction.kind]
    groups = _reduced_groups(reduction)
    terms = product(operand.shape[reduction.rank :])
    is_horizontal = not site.along and _has_lanes_inside(reduction, f.lanes)
    if not is_horizontal and is_fixed(terms) and 0 < terms <= _MOST_UNROLLED:
        dims = range(reduction.rank, operand.rank)
        first, *others = (site.at(dims, i).value(operand) for i in range(terms))
        for value in others:
            first = merge(first, value)
        return first

    element = element_in_registers(operand.dtype)
    most = math.inf if element == F32 else 2**63 - 1
    neutral = {"sum": 0, "prod": 1, "max": -most, "min": most}[reduction.kind]
    if reduction.kind == "sum" and element == F32 and not (is_fixed(terms) and terms < _LONG_SUM):
        element = F64
    kind = (replace(site, along=groups[-1]) if is_horizontal else site).type_of(element)
    total = f.variable(neutral, kind)

    def add(inner: Site) -> None:
        value = inner.value(operand).to(kind)
        if is_horizontal and inner.mask is not None:
            value = where(inner.mask, value, neutral)
        total.value = merge(total.value, value)

    with site.each(operand, groups[:-1] if is_horizontal else groups) as inner:
        if is_horizontal:
            length = f.count(operand, groups[-1])
            f.each_vector(
                0,
                length,
                f.lanes,
                lambda i, mask: add(inner.vector_at(groups[-1], i, mask)),
                is_ragged(length, f.lanes),
            )
        else:
            add(inner)
    result = total.value
    if is_horizontal:
        (result,) = fold(lambda low, high: [merge(*low, *high)], [result])
    return result.to(element_in_registers(operand.dtype))
