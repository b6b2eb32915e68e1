"""A random sample of the data, of a size that depends on the model alone."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wolfling.compress import batches
from wolfling.compress.reconstruction.products import product_in
from wolfling.compress.reconstruction.tape import record
from wolfling.model.examples import Example, examples_in

ROWS = 16_384
"""The rows that a typical weight should get. A large model gets half of that."""

_EXAMPLES = 256
_MULTIPLICATIONS = 4e11
_ACTIVATIONS = 2**27
"""The most values that one layer may read or write for all of the sample."""

_PIECES = 16
_MOST_PIECES = 256
_READ_BATCHES, _READ_VALUES = 4_096, 2**30
"""Reading stops at either, so the data may be endless."""


class Sample(NamedTuple):
    """Small batches to fit on, and others on which to judge the result, if there are any."""

    fitting: list[Example]
    held_out: list[Example]
    examples: int


class _Drawn(NamedTuple):
    """Some examples, each with its lot. The lowest lots make up the sample."""

    batch: Example
    lots: Tensor


def draw_sample(model: nn.Module, data: Iterable[Any], weights: Container[Tensor]) -> Sample:
    """Read the data once, and keep each example with the same chance."""
    stream = _examples(data)
    if (first := next(stream, None)) is None:
        raise ValueError("data holds no batches. If it is an iterator, it may be used up.")
    axis = batches.example_axis(model, first)
    capacity = _capacity(model, batches.select(first, axis, torch.arange(1)), weights)
    drawn: list[_Drawn] = []
    limit, held = 1.0, 0
    for batch in chain([first], stream):
        lots = torch.rand(batches.count(batch, axis), dtype=torch.float64)
        for some in _below([_Drawn(batch, lots)], axis, limit):
            drawn.append(some)
            held += _size(some.batch)
        if held > 2 * capacity:
            limit = _last_lot(drawn, capacity, axis)
            drawn, held = _below(drawn, axis, limit), capacity
    drawn = _below(drawn, axis, _last_lot(drawn, capacity, axis))
    return _divided(drawn, axis, capacity)


def _examples(data: Iterable[Any]) -> Iterator[Example]:
    """Yield the batches' inputs, up to a limit. A list may be sorted, so it is read at random."""
    if isinstance(data, Sequence) and not isinstance(data, str):
        data = map(data.__getitem__, torch.randperm(len(data))[:_READ_BATCHES].tolist())
    values = 0
    for example in islice(examples_in(data), _READ_BATCHES):
        if all(tensor.numel() == 0 for tensor in batches.parts(example)) and batches.parts(example):
            continue
        yield example
        if (values := values + _size(example)) > _READ_VALUES:
            break


def _size(batch: Example) -> int:
    """Count the values in a batch's tensors. The work on it is taken to grow with that."""
    return max(1, sum(tensor.numel() for tensor in batches.parts(batch)))


def _capacity(model: nn.Module, example: Example, weights: Container[Tensor]) -> int:
    """Return the size of the sample, from the work that one example takes."""
    rows: dict[Any, int] = defaultdict(int)
    widest = 1
    for step in record(model, example).steps:
        if product := product_in(step, weights):
            groups, outputs, inputs = product.weight.shape[:3]
            rows[product.weight] += product.rows
            widest = max(widest, product.rows * groups * max(outputs, inputs))
    if not rows:
        return _EXAMPLES * _size(example)
    sizes = {view: torch.Size(view.shape).numel() for view in rows}
    typical = _weighted_median(list(rows.values()), list(sizes.values()))
    work = sum(rows[view] * size for view, size in sizes.items())
    wanted = max(ROWS / typical, _EXAMPLES)
    affordable = max(_MULTIPLICATIONS, ROWS / 2 * sum(sizes.values())) / work
    return round(max(1, min(wanted, affordable, _ACTIVATIONS / widest)) * _size(example))


def _weighted_median(values: list[int], weights: list[int]) -> int:
    ordered, order = torch.tensor(values).sort()
    totals = torch.tensor(weights)[order].cumsum(0)
    return int(ordered[torch.searchsorted(totals, totals[-1] // 2)])


def _last_lot(drawn: list[_Drawn], capacity: int, axis: int | None) -> float:
    """Return the highest lot that still fits."""
    lots, order = torch.cat([some.lots for some in drawn]).sort()
    sizes = torch.cat([torch.full_like(x.lots, _size(x.batch) / len(x.lots)) for x in drawn])
    fitting = max(1, int((sizes[order].cumsum(0) <= capacity).sum()))
    if axis is None:  # Each batch then takes a tape.
        fitting = min(fitting, _MOST_PIECES)
    return 1.0 if fitting == len(lots) else float(lots[fitting - 1])


def _below(drawn: list[_Drawn], axis: int | None, limit: float) -> list[_Drawn]:
    return [_chosen(x, axis, x.lots <= limit) for x in drawn if (x.lots <= limit).any()]


def _chosen(drawn: _Drawn, axis: int | None, mask: Tensor) -> _Drawn:
    return _Drawn(batches.select(drawn.batch, axis, mask.nonzero()[:, 0]), drawn.lots[mask])


def _divided(drawn: list[_Drawn], axis: int | None, capacity: int) -> Sample:
    """Hold out an eighth of the examples. A lone batch without an axis serves both ends."""
    lots = torch.cat([some.lots for some in drawn]).sort().values
    kept = max(1, len(lots) - max(1, len(lots) // 8))
    limit = float(lots[kept - 1])
    rest = [_chosen(x, axis, x.lots > limit) for x in drawn if (x.lots > limit).any()]
    fitting, held_out = (
        _pieces([x.batch for x in some], axis, capacity // _PIECES)
        for some in (_below(drawn, axis, limit), rest)
    )
    return Sample(fitting, held_out or (fitting if axis is None else []), kept)


def _pieces(some: list[Example], axis: int | None, size: int) -> list[Example]:
    """Gather examples of one form into batches of about this size."""
    if axis is None:
        return some
    by_form: dict[Hashable, list[Example]] = defaultdict(list)
    for batch in some:
        by_form[batches.form(batch, axis)].append(batch)
    pieces = []
    for joined in (batches.join(alike, axis) for alike in by_form.values()):
        indices = torch.arange(batches.count(joined, axis)).chunk(-(-_size(joined) // max(1, size)))
        pieces += [batches.select(joined, axis, part) for part in indices]
    return pieces
