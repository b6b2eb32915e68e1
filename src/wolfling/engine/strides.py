"""How tensors' entries lie in memory."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Shape = tuple[int, ...]


def real(tensor: Tensor) -> Tensor:
    """View complex numbers as pairs of reals."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions whose size is not 1, from the longest stride to the shortest."""
    spread = (dim for dim, size in enumerate(tensor.shape) if size != 1)
    return sorted(spread, key=tensor.stride, reverse=True)


def permuted(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.permute([dim for dim in range(tensor.ndim) if dim not in order] + order)


def unflatten(flat: Tensor, like: Tensor, order: list[int]) -> Tensor:
    """Undo `permuted(like, order).flatten()`."""
    spread = flat.view([like.shape[dim] for dim in order])
    return spread.permute([order.index(dim) for dim in sorted(order)]).reshape(like.shape)


def memory_indices(like: Tensor) -> Tensor:
    """Number the entries of a tensor in the order in which they lie in memory."""
    index = torch.arange(like.numel(), dtype=torch.int32, device=like.device)
    return unflatten(index, like, memory_order(like))


def is_dense(tensor: Tensor) -> bool:
    """Whether the entries fill one stretch of memory, in some order, with no gap or repeat."""
    return tensor.is_contiguous() or permuted(tensor, memory_order(tensor)).is_contiguous()


def same_layout(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, where those matter."""
    first, second = one.stride(), other.stride()
    return first == second or _strides_agree(one.shape, first, second)


@lru_cache(maxsize=1024)
def _strides_agree(shape: Shape, first: Shape, second: Shape) -> bool:
    return all(size < 2 or a == b for size, a, b in zip(shape, first, second, strict=True))


@lru_cache(maxsize=1024)
def extent(shape: Shape, strides: Shape) -> int:
    """The length of the memory from a tensor's first entry to its last, in entries."""
    return sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) + 1


def piece_size(tensor: Tensor) -> int:
    """How many entries torch's operations should take at a time. It is a multiple of any block.

    Their temporaries then fit a CPU's cache, or take little of a GPU's memory.
    """
    return 1 << 18 if tensor.is_cpu else 1 << 24


def pieces(tensor: Tensor, multiple: int = 1) -> list[slice]:
    """Divide a tensor's entries, in memory order, into runs of a multiple of `piece_size`."""
    count, size = tensor.numel(), multiple * piece_size(tensor)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def batches(counts: list[int], most: float) -> list[slice]:
    """Divide tensors of these sizes, in order, into runs of at most so many entries or of one."""
    starts, size = [0], 0
    for index, count in enumerate(counts):
        if index and size + count > most:
            starts.append(index)
            size = 0
        size += count
    return [slice(*ends) for ends in zip(starts, [*starts[1:], len(counts)], strict=True)]


def overlapping(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> list[int]:
    """Return the indices of the stretches of memory that share a byte with another."""
    indices = np.flatnonzero((sizes > 0) & (starts != 0))
    indices = indices[starts[indices].argsort(kind="stable")]
    starts, ends = starts[indices], (starts + sizes)[indices]
    overlaps = np.zeros(len(indices), np.bool_)
    overlaps[1:] = starts[1:] < np.maximum.accumulate(ends)[:-1]
    overlaps[:-1] |= ends[:-1] > starts[1:]
    return sorted(indices[overlaps].tolist())
