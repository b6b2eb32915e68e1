"""The linear maps that can be fitted, each with all its uses on some tapes.

Most weights are one map. A stack of experts, or attention's packed projections, may be several.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from wolfling.compress.reconstruction.products import Product, product_in
from wolfling.compress.reconstruction.tape import Slot, Tape, View
from wolfling.sparsity.blocks import BLOCK_SIZE

WIDEST = 5_120
"""A fit takes the cube of its inputs in time. A map with more is fitted in parts."""

_RESHAPES = ("view", "_unsafe_view")


class Shift(NamedTuple):
    """A vector that moves a product's outputs: a bias, or with sign −1 a BatchNorm's mean."""

    vector: View
    sign: int


@dataclass(eq=False)
class Use:
    """A product, and its position on one of the tapes."""

    tape: int
    position: int
    product: Product
    shift: Shift | None


@dataclass(eq=False)
class LinearMap:
    """A weight, or a part of one.

    Attributes:
        weight: As (groups, outputs, inputs, *taps).
        inputs: Which of its products' inputs it reads.
        shift: What can move its outputs and nothing else, if anything can.
    """

    weight: View
    inputs: slice
    uses: list[Use]
    shift: Shift | None

    @property
    def rows(self) -> int:
        return sum(use.product.rows for use in self.uses)


def linear_maps(
    tapes: Sequence[Tape], weights: Container[Tensor], movable: Container[Tensor]
) -> list[LinearMap]:
    """Return the maps in the order of their first use.

    A weight has none if the tapes also read it in another way, since a fit would not see that.

    Args:
        movable: The biases and statistics that may change.
    """
    uses: dict[View, list[Use]] = defaultdict(list)
    reads: Counter[Tensor] = Counter()
    for number, tape in enumerate(tapes):
        for position, step in enumerate(tape.steps):
            if not step.name.endswith("_like") and not step.name.startswith("new_"):
                reads.update(x.base for x in step.sources() if isinstance(x, View))
            if product := product_in(step, weights):
                shift = _shift_of(product, tape, position)
                uses[product.weight].append(Use(number, position, product, shift))

    def start(view: View) -> float:
        firsts = {use.tape: use.position for use in reversed(uses[view])}
        return fmean(position / len(tapes[tape].steps) for tape, position in firsts.items())

    fitted = _read_only_as([view for view in uses for _ in uses[view]], reads)
    shifts = {view: _common_shift(uses[view]) for view in uses}
    vectors = [(view, shift.vector) for view, shift in shifts.items() if shift]
    owners = Counter(vector for _, vector in vectors)
    free = _read_only_as([vector for view, vector in vectors for _ in uses[view]], reads)
    found: list[LinearMap] = []
    for view in sorted((view for view in uses if view.base in fitted), key=start):
        shift = shifts[view]
        base = shift.vector.base if shift and owners[shift.vector] == 1 else None
        is_free = base in free and base in movable
        found += _in_parts(view, uses[view], shift if is_free else None)
    return found


def _read_only_as(views: Sequence[View], reads: Counter[Tensor]) -> set[Tensor]:
    """Return the tensors that are read through these views alone, if those do not overlap."""
    by_base: dict[Tensor, list[View]] = defaultdict(list)
    for view in views:
        by_base[view.base].append(view)
    return {
        base
        for base, own in by_base.items()
        if len(own) == reads[base] and _are_disjoint(base, set(own))
    }


def _are_disjoint(base: Tensor, views: set[View]) -> bool:
    marks = torch.empty_strided(base.shape, base.stride(), dtype=torch.bool).fill_(False)
    for view in views:
        view.over(marks).fill_(True)
    return int(marks.count_nonzero()) == sum(torch.Size(view.shape).numel() for view in views)


def _common_shift(uses: Sequence[Use]) -> Shift | None:
    shifts = {use.shift for use in uses}
    return shifts.pop() if len(shifts) == 1 else None


def _shift_of(product: Product, tape: Tape, position: int) -> Shift | None:
    """Find the product's bias, or the bias or the BatchNorm that alone reads its result."""
    outputs = (product.weight.shape[0] * product.weight.shape[1],)
    layout = tape.steps[position].layout
    assert layout
    is_last = product.output_axis == len(layout[0]) - 1
    is_convolution = tape.steps[position].name == "convolution"
    if isinstance(bias := product.bias, View):
        return Shift(bias, 1) if bias.shape == outputs and (is_last or is_convolution) else None
    is_second = product.output_axis == 1
    while len(readers := tape.readers.get(Slot(position, 0), [])) == 1:
        if (position := readers[0]) == len(tape.steps):
            break
        step = tape.steps[position]
        if step.name == "native_batch_norm" and is_second and not step.args[5]:
            return Shift(step.args[3], -1) if isinstance(step.args[3], View) else None
        if step.name == "add" and is_last and not step.kwargs:
            bias = step.args[1]
            return Shift(bias, 1) if isinstance(bias, View) and bias.shape == outputs else None
        if not (step.name in _RESHAPES and step.layout and step.layout[0][-1:] == outputs):
            break
        is_second = False
    return None


def _in_parts(view: View, uses: list[Use], shift: Shift | None) -> Iterator[LinearMap]:
    """Divide a wide map's inputs evenly, between blocks."""
    inputs = view.shape[2]
    parts = -(-torch.Size(view.shape[2:]).numel() // WIDEST)
    width = BLOCK_SIZE * -(-inputs // (parts * BLOCK_SIZE))
    for start in range(0, inputs, width):
        own = slice(start, start + width)
        shape = (*view.shape[:2], min(width, inputs - start), *view.shape[3:])
        part = view._replace(shape=shape, offset=view.offset + start * view.strides[2])
        yield LinearMap(part, own, uses, shift)
