"""Matrix products on stacks: what symmetry saves, and what the hardware offers."""

import torch
from torch import Tensor

from wolfling._compat import cpu_has_bfloat16

STRIP = 128
"""The rows of a symmetric product that are computed in one call."""


def symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two stacks whose products are symmetric, computing little more than a triangle."""
    if not _splits(left):
        return torch.bmm(left, right)
    count, side, _ = left.shape
    product = left.new_empty(count, side, side)
    for start in range(0, side, STRIP):
        stop = start + STRIP
        strip = product[:, start:stop, start:]
        torch.bmm(left[:, start:stop], right[:, :, start:], out=strip)
        product[:, stop:, start:stop] = strip[:, :, STRIP:].mT
    return product


def quadratic(symmetric: Tensor, b: float, c: float) -> Tensor:
    """Return `b·R + c·R²` for each symmetric R of a stack."""
    if not _splits(symmetric):
        return torch.baddbmm(symmetric, symmetric, symmetric, beta=b, alpha=c)
    return symmetric_product(symmetric, symmetric).mul_(c).add_(symmetric, alpha=b)


def _splits(x: Tensor) -> bool:
    """Whether the arithmetic that symmetry saves is worth the further calls."""
    return x.is_cpu and x.dtype != torch.bfloat16 and x.shape[1] >= 2 * STRIP


def multiplies_precisely(x: Tensor) -> bool:
    """Whether products keep float32's digits, which `set_float32_matmul_precision` can forbid."""
    if x.dtype != torch.float32:
        return x.dtype == torch.float64
    backend = torch.backends.mkldnn if x.is_cpu else torch.backends.cuda
    precision = backend.matmul.fp32_precision
    if precision == "tf32" and x.is_cpu:
        return not cpu_has_bfloat16()  # Older CPUs ignore the request.
    return precision in ("none", "ieee")


def has_fast_bfloat16(x: Tensor) -> bool:
    """Whether the tensor's device has instructions that multiply bfloat16."""
    if x.is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return x.is_cpu and cpu_has_bfloat16()
