"""Polar factors of a network's weights, each seen as a matrix with a row for each output."""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType

import torch
from torch import Tensor

from wolfling.linalg import in_kernel, in_torch
from wolfling.linalg.blocks import Blocks, Gain
from wolfling.linalg.newton_schulz import NewtonSchulz


def orthogonalize(
    tensors: Sequence[Tensor],
    method: NewtonSchulz,
    *,
    block_rows: int | None = None,
    gain: Gain | None = None,
    transposed_groups: int = 0,
) -> list[Tensor]:
    """Return each tensor's polar factor, in the tensor's shape.

    Args:
        block_rows: Cut the rows into equal blocks of at most this many, each with its own factor.
        gain: Scales each block.
        transposed_groups: Unless it is 0, the tensors have the layout of a transposed convolution
            with this many groups: (inputs, outputs of a group, ...).
    """
    if transposed_groups:
        turned = [swap_inputs_and_outputs(tensor, transposed_groups) for tensor in tensors]
        found = orthogonalize(turned, method, block_rows=block_rows, gain=gain)
        return [swap_inputs_and_outputs(tensor, transposed_groups) for tensor in found]
    blocks = Blocks(block_rows, gain)
    results = [x if _has_rows_in_order(x.shape, x.stride()) else x.contiguous() for x in tensors]
    shares: dict[ModuleType, list[int]] = {}
    for index, tensor in enumerate(results):
        if tensor.numel():
            shares.setdefault(_backend_for(tensor, method, blocks), []).append(index)
    for backend, indices in shares.items():
        found = backend.polar_factors([results[index] for index in indices], method, blocks)
        for index, result in zip(indices, found, strict=True):
            results[index] = result
    return results


def _backend_for(tensor: Tensor, method: NewtonSchulz, blocks: Blocks) -> ModuleType:
    rows = tensor.shape[0]
    if rows >= in_torch.BFLOAT16_SIDE and in_torch.prefers_bfloat16(
        tensor, blocks.height(rows), tensor.numel() // rows, method
    ):
        return in_torch
    return in_kernel if in_kernel.takes(tensor) else in_torch


def swap_inputs_and_outputs(tensor: Tensor, groups: int) -> Tensor:
    """Turn a transposed convolution's kernel into a convolution's, or back."""
    return tensor.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


@lru_cache(maxsize=1024)
def _has_rows_in_order(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    """Whether rows follow each other without gaps, as they also do in a channels-last kernel."""
    axes = [*sorted(range(1, len(shape)), key=strides.__getitem__), 0]
    expected = 1
    for axis in axes:
        if shape[axis] > 1 and strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True
