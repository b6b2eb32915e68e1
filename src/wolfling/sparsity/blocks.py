"""Blocks: four neighbouring inputs of one output, or in a convolution four input channels at a tap.

That is what one lane of an int8 dot product takes. Where the inputs are no multiple of four, each
output's last block is short. A tensor of blocks has its weights' shape, but for the input axis.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from wolfling import jit
from wolfling._compat.tensors import is_plain_memory
from wolfling.engine import strides
from wolfling.model.layers import Kind
from wolfling.model.matrices import Matrix

BLOCK_SIZE = 4


def input_axis(matrix: Matrix) -> int:
    """Return the axis along which a matrix's blocks run. In a stack of matrices it is the last."""
    return matrix.tensor.ndim - 1 if matrix.kind is Kind.OTHER else 1 - matrix.output_axis


def shape_of_blocks(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], -(-shape[axis] // BLOCK_SIZE), *shape[axis + 1 :])


def block_sums(values: Tensor, axis: int) -> Tensor:
    """Return the sum of each block."""
    first = _member(values, axis, 0)
    sums = torch.empty_like(first)
    if not _run_kernel("sum", values, sums, axis):
        sums.copy_(first)
        for member in (_member(values, axis, offset) for offset in range(1, BLOCK_SIZE)):
            sums.narrow(axis, 0, member.shape[axis]).add_(member)
    return sums


def block_norms(values: Tensor, axis: int) -> Tensor:
    """Return the L2 norm of each block, in at least single precision."""
    working = torch.promote_types(values.dtype, torch.float32)
    return block_sums(values.detach().to(working).square(), axis).sqrt_()


def spread_blocks(blocks: Tensor, like: Tensor, axis: int) -> Tensor:
    """Return a tensor of the shape and layout of `like`, in which each entry has its block's."""
    spread = torch.empty_like(like, dtype=blocks.dtype)
    if not (blocks.is_contiguous() and spread.is_contiguous()):
        blocks = torch.empty_like(_member(spread, axis, 0)).copy_(blocks)
    if not _run_kernel("spread", spread, blocks, axis):
        for member in (_member(spread, axis, offset) for offset in range(BLOCK_SIZE)):
            member.copy_(blocks.narrow(axis, 0, member.shape[axis]))
    return spread


def _member(values: Tensor, axis: int, offset: int) -> Tensor:
    """View one entry of every block that has it."""
    return values[(*[slice(None)] * axis, slice(offset, None, BLOCK_SIZE))]


def _run_kernel(name: str, entries: Tensor, blocks: Tensor, axis: int) -> bool:
    """Run a kernel on two tensors with one order of dimensions, if it takes them. Tell if so."""
    takes_them = all(
        x.is_cpu and x.dtype == torch.float32 and is_plain_memory(x) and not x.requires_grad
        for x in (entries, blocks)
    )
    if not (takes_them and entries.numel() and strides.is_dense(entries) and jit.available()):
        return False
    if blocks.shape != shape_of_blocks(entries.shape, axis):
        raise ValueError(f"{tuple(blocks.shape)} are not the blocks of {tuple(entries.shape)}")
    from wolfling.sparsity.block_kernels import kernel

    width = entries.shape[axis]
    stride = entries.stride(axis) if width > 1 else entries.numel()
    rows = entries.numel() // (width * stride)
    if width % BLOCK_SIZE == 0:  # Then no block spans two rows, even if they are joined.
        rows, width = 1, rows * width
    kernel(name)(entries.data_ptr(), blocks.data_ptr(), rows, width, stride)
    return True
