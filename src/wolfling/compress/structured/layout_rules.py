"""How labels pass through the operations that only rearrange entries."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
import torch

from wolfling.compress.structured.labels import FIXED, INDEXED, Axis, Ids, Labels
from wolfling.model.operations import Operation


def same(labels: Labels, op: Operation) -> None:
    labels.put(op.result, *labels.get(op.args[0]))


def permute(labels: Labels, op: Operation) -> None:
    axes, is_weight = labels.get(op.args[0])
    if op.name == "permute":
        axes = [axes[dim] for dim in op.args[1]]
    elif axes:
        first, second = op.args[1:] or (0, -1)
        axes[first], axes[second] = axes[second], axes[first]
    labels.put(op.result, axes, is_weight)


def expand(labels: Labels, op: Operation) -> None:
    x, shape = op.args[0], op.result.shape
    axes, is_weight = labels.get(x)
    grown = [
        axes[i] if x.ndim >= -i and x.shape[i] == shape[i] else labels.fresh(shape[i])
        for i in range(-len(shape), 0)
    ]
    labels.put(op.result, grown, is_weight)


def repeat(labels: Labels, op: Operation) -> None:
    x, counts = op.args
    axes = [None] * (len(counts) - x.ndim) + labels.axes(x)
    tiled = (a if a is None else np.tile(a, n) for a, n in zip(axes, counts, strict=True))
    labels.put(op.result, tiled)


def reshape(labels: Labels, op: Operation) -> None:
    """Merge each run of old axes into one, and split that into the run of new axes."""
    x, result = op.args[0], op.result
    old, is_weight = labels.get(x)
    new: list[Axis] = [None] * result.ndim
    if x.dtype != result.dtype or not x.numel():
        labels.pin(old, FIXED)
    else:
        for sources, targets in _runs(op.shape, result.shape):
            is_weight &= len(sources) == len(targets) == 1
            merged = _merge(labels, [old[i] for i in sources], [op.shape[i] for i in sources])
            if merged is not None:
                position, axis = _split(labels, merged, [result.shape[i] for i in targets])
                new[targets[position]] = axis
    labels.put(result, new, is_weight)


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Pair up the shortest runs of axes that have equal sizes in all, leaving out size 1."""
    sources, targets = ((i for i, size in enumerate(shape) if size > 1) for shape in (old, new))
    for source in sources:
        run = [source], [next(targets)]
        while gap := math.prod(old[i] for i in run[0]) - math.prod(new[i] for i in run[1]):
            run[gap > 0].append(next(targets if gap > 0 else sources))
        yield run


def _merge(labels: Labels, axes: list[Axis], sizes: list[int]) -> Axis:
    """Only one of the axes can keep its channels: the outermost that has any to remove.

    Failing that it is the innermost that fits any width, as where one key serves many heads.
    """
    if len(axes) == 1:
        return axes[0]
    removable = (i for i, axis in enumerate(axes) if labels.is_removable(axis))
    flexible = (i for i in reversed(range(len(axes))) if labels.is_unpinned(axes[i]))
    chosen = next(chain(removable, flexible), None)
    labels.pin((a for i, a in enumerate(axes) if i != chosen), "they are merged with other axes")
    if chosen is None or (axis := axes[chosen]) is None:
        return None
    return np.tile(axis.repeat(math.prod(sizes[chosen + 1 :])), math.prod(sizes[:chosen]))


def _split(labels: Labels, axis: Ids, sizes: list[int]) -> tuple[int, Ids]:
    """Return which of the new axes carries the channels, and its labels."""
    if len(sizes) == 1:
        return 0, axis
    channels = labels.find(axis).reshape(sizes)
    by_axis = [np.moveaxis(channels, i, 0).reshape(size, -1) for i, size in enumerate(sizes)]
    for position, rows in enumerate(by_axis):
        if (rows == rows[:, :1]).all():  # An earlier merge is undone.
            return position, rows[:, 0]
    # Features are split into heads, perhaps after an axis that parts queries, keys and values.
    position = int(len(sizes) > 2 and sizes[0] <= 3)
    return position, labels.join_rows(by_axis[position])


def select(labels: Labels, op: Operation) -> None:
    """One matrix from a stack, such as an expert's, is still a weight."""
    axes, is_weight = labels.get(op.args[0])
    labels.pin([axes.pop(op.arg(1, "dim", 0))], INDEXED)
    for result in op.result if op.name == "unbind" else [op.result]:
        labels.put(result, axes, is_weight and result.ndim > 1)


def index(labels: Labels, op: Operation) -> None:
    """The axes after the last one that is indexed pass through."""
    x, indices = op.args
    axes = labels.axes(x)
    count = sum(1 if i is None or i.dtype != torch.bool else i.ndim for i in indices)
    used = [axis for part in indices if part is not None for axis in labels.axes(part)]
    labels.pin([*axes[:count], *used], INDEXED)
    rest = axes[count:]
    labels.put(op.result, [None] * (op.result.ndim - len(rest)) + rest)


def slice_(labels: Labels, op: Operation) -> None:
    x, dim = op.args[0], op.arg(1, "dim", 0)
    axes, is_weight = labels.get(x)
    if op.result.shape != x.shape:
        bounds = slice(op.arg(2, "start"), op.arg(3, "end"), op.arg(4, "step"))
        [axes[dim]] = _pieces(labels, axes[dim], [bounds])
    labels.put(op.result, axes, is_weight)


def _pieces(labels: Labels, axis: Axis, bounds: Sequence[slice]) -> list[Axis]:
    """Cut an axis up by position. Only a layer's own outputs may yet turn out to be heads."""
    if axis is None or not labels.is_output_of_a_layer(axis):
        labels.pin([axis], INDEXED)
        return [None] * len(bounds)
    labels.sliced.append(axis)
    return [axis[piece] for piece in bounds]


def split(labels: Labels, op: Operation) -> None:
    """Equal parts, such as gates or queries and keys, lose the same indices and so stay equal."""
    axes, dim = labels.axes(op.args[0]), op.arg(2, "dim", 0)
    if (axis := axes[dim]) is not None and len({part.shape for part in op.result}) == 1:
        pieces: list[Axis] = [labels.join_rows(axis.reshape(len(op.result), -1).T)] * len(op.result)
    else:
        ends = accumulate((part.shape[dim] for part in op.result), initial=0)
        pieces = _pieces(labels, axis, [slice(*pair) for pair in pairwise(ends)])
    for part, piece in zip(op.result, pieces, strict=True):
        axes[dim] = piece
        labels.put(part, axes)


def fold(labels: Labels, op: Operation) -> None:
    """`glu` folds an axis in two, and `pixel_shuffle` spreads neighbouring channels over space."""
    axes, dim = labels.axes(op.args[0]), op.arg(1, "dim", -1) if op.name == "glu" else -3
    if (axis := axes[dim]) is not None:
        size = op.result.shape[dim]
        rows = axis.reshape(2, size).T if op.name == "glu" else axis.reshape(size, -1)
        axes[dim] = labels.join_rows(rows)
    if op.name != "glu":
        labels.pin(axes[-2:], "they are merged with other axes")
        axes[-2:] = None, None
    labels.put(op.result, axes)


def concatenate(labels: Labels, op: Operation) -> None:
    parts = [part for part in op.args[0] if part.shape != (0,)] or op.args[0]
    columns = zip(*map(labels.axes, parts), strict=True)
    dim = op.arg(1, "dim", 0) % op.result.ndim
    axes = [None if i == dim else labels.join(*column) for i, column in enumerate(columns)]
    if any(labels.axes(part)[dim] is not None for part in parts):
        pieces = []
        for part in parts:
            if (piece := labels.axes(part)[dim]) is None:
                labels.pin([piece := labels.fresh(part.shape[dim])], FIXED)
            pieces.append(piece)
        axes[dim] = np.concatenate(pieces)
    labels.put(op.result, axes)


def stack(labels: Labels, op: Operation) -> None:
    axes = [labels.join(*column) for column in zip(*map(labels.axes, op.args[0]), strict=True)]
    axes.insert(op.arg(1, "dim", 0) % op.result.ndim, None)
    labels.put(op.result, axes)


RULES: dict[str, Callable[[Labels, Operation], None]] = {
    **dict.fromkeys(("_to_copy", "alias", "clone", "detach", "lift_fresh"), same),
    **dict.fromkeys(("permute", "t", "transpose"), permute),
    **dict.fromkeys(("_unsafe_view", "squeeze", "unsqueeze", "view"), reshape),
    **dict.fromkeys(("select", "unbind"), select),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), split),
    **dict.fromkeys(("glu", "pixel_shuffle"), fold),
    "cat": concatenate,
    "expand": expand,
    "index": index,
    "repeat": repeat,
    "slice": slice_,
    "stack": stack,
}
