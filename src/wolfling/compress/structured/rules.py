"""How each ATen operation carries labels from its arguments to its results.

An operation that has no rule pins every channel that reaches it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from wolfling.compress.structured import layout_rules as layout
from wolfling.compress.structured.labels import FIXED, Axis, Labels
from wolfling.model.examples import tensors_in
from wolfling.model.operations import PRODUCTS, Operation

NOT_UNDERSTOOD = "which is not understood"
_NO_WEIGHT = "a product of two activations sums over them"


def apply(labels: Labels, op: Operation) -> None:
    """Label an operation's results."""
    rule = RULES.get(op.name, elementwise if is_elementwise(op.name) else None)
    if op.name == "as_strided" and op.result is op.args[0] and op.result.shape == op.shape:
        return None  # Pooling to one pixel restates the strides of its result in channels_last.
    if rule and "out" not in op.kwargs and not any(t.is_nested for t in tensors_in(op.args)):
        with suppress(IndexError, ValueError):  # A form of the operation that the rule lacks.
            return rule(labels, op)
    return unknown(labels, op)


def unknown(labels: Labels, op: Operation) -> None:
    """Pin all that goes in. What comes out carries the reason on to the channels that it meets."""
    reason = f"they reach {op.name}, {NOT_UNDERSTOOD}"
    axes = [axis for tensor in tensors_in((op.args, op.kwargs)) for axis in labels.axes(tensor)]
    labels.pin(axes, reason)
    if any(axis is not None for axis in axes):
        for tensor in tensors_in(op.result):
            if not tensor.is_nested:
                labels.put(tensor, map(labels.fresh, tensor.shape))
                labels.pin(labels.axes(tensor), reason)


@cache
def is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in _UNTAGGED or any(torch.Tag.pointwise in form.tags for form in overloads)


def broadcast(labels: Labels, result: Tensor, operands: Iterable[Tensor]) -> list[Axis]:
    """Join the operands along each axis of the result on which they are not broadcast."""
    operands = list(operands)
    return [
        labels.join(*(labels.axes(x)[i] for x in operands if x.ndim >= -i and x.shape[i] > 1))
        for i in range(-result.ndim, 0)
    ]


def elementwise(labels: Labels, op: Operation) -> None:
    results = list(tensors_in(op.result))
    axes = broadcast(labels, results[0], tensors_in((op.args, op.kwargs))) if results else []
    for result in results:
        labels.put(result, axes if result.shape == results[0].shape else [None] * result.ndim)


def uniform(labels: Labels, op: Operation) -> None:
    """A new tensor that is alike along every axis fits any width."""
    labels.put(op.result, map(labels.fresh, op.result.shape))


def mixing(labels: Labels, op: Operation, dims: Callable[[Operation], Iterable[int]]) -> None:
    """An operation that mixes the entries along some axes, and may resize or drop those axes."""
    x, *others = tensors_in((op.args, op.kwargs))
    axes = labels.axes(x)
    mixed = {dim % x.ndim for dim in dims(op)} if x.ndim else set()
    reason = f"{op.name.removeprefix('native').strip('_')} mixes them"
    labels.pin([axes[i] for i in mixed] + [a for y in others for a in labels.axes(y)], reason)
    for result in tensors_in(op.result):
        if result.ndim != x.ndim:
            rest = [axis for i, axis in enumerate(axes) if i not in mixed]
            labels.put(result, rest or [None] * result.ndim)
        else:  # Pinned labels that still fit go on, so that a residual stream is reported once.
            fits = (old == new for old, new in zip(x.shape, result.shape, strict=True))
            labels.put(result, (a if fit else None for a, fit in zip(axes, fits, strict=True)))


def _given_dims(op: Operation, position: int = 1) -> Iterable[int]:
    dims = op.arg(position, "dim")
    return [dims] if type(dims) is int else dims or range(op.args[0].ndim)


def _last_dims(count: int) -> Callable[[Operation], Iterable[int]]:
    return lambda op: range(-count, 0)


def _padded_dims(op: Operation) -> Iterable[int]:
    return [-1 - index // 2 for index, amount in enumerate(op.args[1]) if amount]


def extreme(labels: Labels, op: Operation) -> None:
    """`max` and `min` either compare two tensors or reduce one."""
    if isinstance(op.arg(1, "other"), Tensor):
        elementwise(labels, op)
    else:
        mixing(labels, op, _given_dims)


def batch_norm(labels: Labels, op: Operation) -> None:
    x, *vectors = tensors_in(op.args)
    axes = labels.axes(x)
    axes[1] = labels.join(axes[1], *(labels.axes(vector)[0] for vector in vectors))
    labels.pin([axes[0], *axes[2:]], "batch_norm mixes them")
    labels.put(op.result[0], axes)


def group_norm(labels: Labels, op: Operation) -> None:
    """Each of the norm's groups is kept or removed as one."""
    x, weight, bias, *_, groups, _ = op.args
    batch, channels, *space = labels.axes(x)
    vectors = [labels.axes(vector)[0] for vector in (weight, bias) if vector is not None]
    channels = labels.join(channels, *vectors)
    labels.pin(space, "group_norm mixes them")
    if weight is None or groups == 1:  # Without a gain, no tensor tells how many groups are left.
        labels.pin([channels], "group_norm mixes them")
    elif channels is not None:
        labels.join_rows(channels.reshape(groups, -1))
    labels.put(op.result[0], [batch, channels, *space])


def linear(labels: Labels, op: Operation) -> None:
    """A dense layer in one operation, as on MPS. Elsewhere torch makes it a matrix product."""
    x, weight, *bias = tensors_in((op.args, op.kwargs))
    *rows, features = labels.axes(x)
    (made, read), is_weight = labels.get(weight)
    summed = labels.join(features, read)
    if is_weight:
        labels.mark(labels.reads, read)
        labels.mark(labels.writes, made)
    else:
        labels.pin([summed], _NO_WEIGHT)
    labels.put(op.result, [*rows, made])
    labels.put(op.result, broadcast(labels, op.result, [op.result, *bias]))


def product(labels: Labels, op: Operation) -> None:
    """A matrix product, perhaps batched, perhaps with a term added."""
    *added, first, second = tensors_in(op.args)
    left, right = labels.get(first), labels.get(second)
    summed = labels.join(left.axes[-1], right.axes[-2])
    if left.is_weight == right.is_weight:
        labels.pin([summed], _NO_WEIGHT)
    else:
        labels.mark(labels.reads, left.axes[-1] if left.is_weight else right.axes[-2])
        labels.mark(labels.writes, left.axes[-2] if left.is_weight else right.axes[-1])
    batch = map(labels.join, left.axes[:-2], right.axes[:-2])
    labels.put(op.result, [*batch, left.axes[-2], right.axes[-1]])
    labels.put(op.result, broadcast(labels, op.result, [op.result, *added]))


def convolution(labels: Labels, op: Operation) -> None:
    x, weight, bias, *_, transposed, _, groups = op.args
    (batch, channels, *space), kernel = labels.axes(x), labels.get(weight)
    outer, inner, *window = kernel.axes
    labels.pin([*space, *window], "a convolution slides along them")
    if groups == 1:
        made, read = (inner, outer) if transposed else (outer, inner)
        labels.join(channels, read)
        if kernel.is_weight:
            labels.mark(labels.reads, read)
        else:
            labels.pin([channels], "a computed kernel reads them")
    elif channels is None or outer is None:
        labels.pin([channels, outer, inner], FIXED)
        made = None
    else:  # Each of the groups is kept or removed as one. In a depthwise layer it is a channel.
        labels.pin([inner], "they are split among a convolution's groups")
        units = labels.join_rows(np.hstack([a.reshape(groups, -1) for a in (channels, outer)]))
        made = units.repeat(op.result.shape[1] // groups)
    if kernel.is_weight and groups == 1:
        labels.mark(labels.writes, made)
    made = made if bias is None else labels.join(made, labels.axes(bias)[0])
    labels.put(op.result, [batch, made, *[None] * len(space)])


def embedding(labels: Labels, op: Operation) -> None:
    table, positions = labels.get(op.args[0]), labels.axes(op.args[1])
    labels.pin(table.axes[:1], "they are the rows of an embedding")
    if table.is_weight:
        labels.mark(labels.writes, table.axes[1])
    labels.put(op.result, [*positions, table.axes[1]])


_UNTAGGED = {
    *("bernoulli", "copy", "fill", "normal", "uniform", "zero", "native_dropout"),
    *("_prelu_kernel", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"),
    *("log_sigmoid_forward", "mish", "softplus", "threshold", "masked_fill", "where"),
    *(f"{kind}_like" for kind in ("empty", "full", "ones", "rand", "randn", "zeros")),
}
_FILLS = ("empty", "full", "ones", "zeros")
_REDUCTIONS = ("all", "amax", "amin", "any", "argmax", "argmin", "logsumexp", "mean", "std", "sum")
_SCANS = ("_log_softmax", "_safe_softmax", "_softmax", "cumsum", "flip", "var", "var_mean")
_WINDOWS = (
    *("avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d", "max_pool{}d_with_indices"),
    *("reflection_pad{}d", "replication_pad{}d", "upsample_nearest{}d"),
    "_upsample_nearest_exact{}d",
)
_MIXED_DIMS: dict[str, Callable[[Operation], Iterable[int]]] = {
    **dict.fromkeys((*_REDUCTIONS, *_SCANS), _given_dims),
    **{name.format(n): _last_dims(n) for name in _WINDOWS for n in (1, 2, 3)},
    "upsample_linear1d": _last_dims(1),
    "upsample_bilinear2d": _last_dims(2),
    "upsample_bicubic2d": _last_dims(2),
    "upsample_trilinear3d": _last_dims(3),
    "constant_pad_nd": _padded_dims,
    **dict.fromkeys(("linalg_vector_norm", "roll"), partial(_given_dims, position=2)),
    "index_select": _given_dims,
    "native_layer_norm": lambda op: range(-len(op.args[1]), 0),
}

RULES: dict[str, Callable[[Labels, Operation], None]] = {
    **layout.RULES,
    **{name: partial(mixing, dims=dims) for name, dims in _MIXED_DIMS.items()},
    **dict.fromkeys((*_FILLS, *(f"new_{name}" for name in _FILLS), "rand", "randn"), uniform),
    **dict.fromkeys(PRODUCTS, product),
    **dict.fromkeys(("max", "min"), extreme),
    "convolution": convolution,
    "embedding": embedding,
    "linear": linear,
    "native_batch_norm": batch_norm,
    "native_group_norm": group_norm,
}
