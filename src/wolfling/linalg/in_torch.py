"""Polar factors in torch's operations, for any device and precision."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from wolfling._compat import cpu_has_bfloat16
from wolfling.linalg.blocks import Blocks
from wolfling.linalg.newton_schulz import GRAM_ASPECT, NewtonSchulz, polar_factor

BFLOAT16_SIDE = 512
"""From this short side, a CPU's bfloat16 products beat the kernel on a squarish matrix."""
BATCH_ENTRIES = 2**18
"""On a CPU, matrices of one shape share calls until they have this many entries."""
STRIP = 128
"""The rows of a symmetric product that are computed in one call."""


def polar_factors(tensors: Sequence[Tensor], method: NewtonSchulz, blocks: Blocks) -> list[Tensor]:
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.shape, tensor.stride(), tensor.dtype, tensor.device].append(index)
    results: dict[int, Tensor] = {}
    for indices in alike.values():
        first = tensors[indices[0]]
        size = max(1, BATCH_ENTRIES // first.numel()) if first.is_cpu else len(indices)
        for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
            found = _of_one_shape([tensors[index] for index in batch], method, blocks)
            results.update(zip(batch, found, strict=True))
    return [results[index] for index in range(len(tensors))]


def _of_one_shape(tensors: list[Tensor], method: NewtonSchulz, blocks: Blocks) -> list[Tensor]:
    """Take the columns in memory order: reordering them only reorders the polar factor's."""
    first = tensors[0]
    rows, columns, height = len(first), first[0].numel(), blocks.height(len(first))
    stack = torch.stack([tensor.as_strided((rows, columns), (columns, 1)) for tensor in tensors])
    if missing := -rows % height:  # Rows of zeros change nothing in their block.
        stack = pad(stack, (0, 0, 0, missing))
    with torch.autocast(first.device.type, enabled=False):
        stack = _of_stack(stack.view(-1, height, columns), method)
    stack = (stack * blocks.gain_for(height, columns)).contiguous().view(len(tensors), -1)
    return [result.as_strided(first.shape, first.stride()) for result in stack]


def _of_stack(x: Tensor, method: NewtonSchulz) -> Tensor:
    _, long, short = x.shape
    if long < short:
        return _of_stack(x.mT, method).mT
    if prefers_bfloat16(x, short, long, method):
        x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=method.eps)
        return polar_factor(_Torch(is_normalized=True), x.bfloat16(), method, False).float()
    on_gram = long >= GRAM_ASPECT * short and _multiplies_precisely(x)
    return polar_factor(_Torch(), x, method, on_gram)


def prefers_bfloat16(x: Tensor, rows: int, columns: int, method: NewtonSchulz) -> bool:
    """Whether direct steps in bfloat16, as `torch.optim.Muon` takes them, are the fastest way."""
    if not method.rough or x.dtype != torch.float32:
        return False
    short, long = sorted((rows, columns))
    if x.is_cuda:
        return short > 64 and torch.cuda.is_bf16_supported(including_emulation=False)
    return x.is_cpu and BFLOAT16_SIDE <= short <= long < 3 * short and cpu_has_bfloat16()


def _multiplies_precisely(x: Tensor) -> bool:
    """Whether products keep float32's digits, which `set_float32_matmul_precision` can forbid."""
    if x.dtype != torch.float32:
        return x.dtype == torch.float64
    backend = torch.backends.mkldnn if x.is_cpu else torch.backends.cuda
    precision = backend.matmul.fp32_precision
    if precision == "tf32" and x.is_cpu:
        return not cpu_has_bfloat16()  # Older CPUs ignore the request.
    return precision in ("none", "ieee")


@dataclass(frozen=True)
class _Torch:
    """`Products` on stacks of matrices."""

    is_normalized: bool = False

    def gram(self, x: Tensor) -> Tensor:
        return self.product(x.mT, x, is_symmetric=True)

    def product(
        self,
        left: Tensor,
        right: Tensor,
        alpha: float = 1,
        beta: float = 0,
        gamma: float = 0,
        is_symmetric: bool = False,
    ) -> Tensor:
        is_large = left.is_cpu and left.dtype != torch.bfloat16 and left.shape[1] >= 2 * STRIP
        if is_symmetric and is_large:
            result = _in_strips(left, right).mul_(alpha)
            result = result.add_(left, alpha=beta) if beta else result
        elif beta:
            result = torch.baddbmm(left, left, right, beta=beta, alpha=alpha)
        else:
            result = torch.bmm(left, right) if alpha == 1 else alpha * torch.bmm(left, right)
        if gamma:
            result.diagonal(0, 1, 2).add_(gamma)
        return result

    def normalize(
        self, x: Tensor, gram: Tensor, eps: float, tight: bool, ridge: float
    ) -> tuple[Tensor, Tensor]:
        if self.is_normalized:
            return x, gram
        diagonal = gram.diagonal(0, 1, 2)
        squared_norm = diagonal.sum(1).view(-1, 1, 1).clamp_(min=eps**2)
        gram.div_(squared_norm).nan_to_num_(0)  # A matrix too large to square gives 0, as in torch.
        if tight:  # No Gram matrix of trace 1 has a smaller norm than the floor here.
            rest = torch.linalg.matrix_norm(gram, keepdim=True).clamp_(min=gram.shape[1] ** -0.5)
            gram /= rest
            squared_norm *= rest
        if ridge:
            diagonal += ridge
        return x * squared_norm.rsqrt_(), gram


def _in_strips(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two stacks whose products are symmetric, computing little more than a triangle."""
    count, side, _ = left.shape
    product = left.new_empty(count, side, side)
    for start in range(0, side, STRIP):
        stop = start + STRIP
        strip = product[:, start:stop, start:]
        torch.bmm(left[:, start:stop], right[:, :, start:], out=strip)
        product[:, stop:, start:stop] = strip[:, :, STRIP:].mT
    return product
