"""Polar factors of a network's weights, each seen as a matrix with a row for each output."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn.functional import pad

from wolfling.linalg.polar import NewtonSchulz, polar_factors

Gain = Callable[[int, int], float]
"""A factor on a result, from the numbers of rows and columns."""


def orthogonalize(
    tensors: Sequence[Tensor],
    method: NewtonSchulz,
    *,
    block_rows: int | None = None,
    gain: Gain | None = None,
) -> list[Tensor]:
    """Return each tensor's polar factor, in the tensor's shape.

    Args:
        block_rows: Cut the rows into equal blocks of at most this many, each with its own factor.
        gain: Scales each block.
    """
    if not all(map(Tensor.numel, tensors)):
        filled = [tensor for tensor in tensors if tensor.numel()]
        found = iter(orthogonalize(filled, method, block_rows=block_rows, gain=gain))
        return [next(found) if tensor.numel() else tensor for tensor in tensors]
    orders = [_columns_in_memory_order(tensor) for tensor in tensors]
    views = [x.permute(order) if order else x for x, order in zip(tensors, orders, strict=True)]
    stacks = polar_factors([_blocks(view, block_rows) for view in views], method)
    results = []
    for stack, view, order in zip(stacks, views, orders, strict=True):
        if gain:
            stack.mul_(gain(*stack.shape[1:]))
        rows = stack if stack.numel() == view.numel() else stack.flatten(0, 1)[: len(view)]
        result = rows.reshape(view.shape)
        results.append(result.movedim(tuple(range(view.ndim)), order) if order else result)
    return results


def _columns_in_memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The permutation that spares a channels-last kernel two copies, or () if none is needed.

    Reordering a matrix's columns only reorders its polar factor's.
    """
    if tensor.is_contiguous():
        return ()
    return 0, *sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True)


def _blocks(tensor: Tensor, most_rows: int | None) -> Tensor:
    """Stack blocks of rows. The last is filled up with zeros, which change nothing in it."""
    count = -(-len(tensor) // most_rows) if most_rows else 1
    rows = -(-len(tensor) // count)
    if missing := count * rows - len(tensor):
        tensor = pad(tensor.flatten(1), (0, 0, 0, missing))
    return tensor.reshape(count, rows, -1)
