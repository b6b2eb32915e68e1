"""The polar factor of a matrix, by Newton-Schulz steps.

The polar factor of `X = U·S·Vᵀ` is `U·Vᵀ`. A Newton-Schulz step `X ← a·X + (b·R + c·R²)·X`, where
`R = X·Xᵀ`, maps each singular value s to `a·s + b·s³ + c·s⁵` and keeps the singular vectors. A few
such steps bring the singular values near 1, at the cost of matrix products alone.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wolfling._compat import cpu_has_bfloat16
from wolfling.linalg.quintics import Quintic

GRAM_ASPECT = 1.5
"""From this ratio of the sides, steps on the Gram matrix take less arithmetic than direct ones."""
GRAM_GAIN = 1000
"""How far such steps may stretch a singular value before their rounding errors grow too."""
STRIP = 128
"""The rows of a symmetric product that are computed in one call."""
BATCH_ENTRIES = 2**19
"""On a CPU, matrices share a call until they hold this many entries, which fit the cache."""


@dataclass(frozen=True)
class NewtonSchulz:
    """A way to approximate the polar factor.

    Attributes:
        steps: The coefficients `(a, b, c)` of each step.
        eps: The least norm that a matrix is divided by, so that zero stays zero.
        tight: Whether to divide by the 4-norm of the singular values instead of their 2-norm,
            the Frobenius norm. They start nearer to 1, for no further product.
        ridge: Added to the scaled Gram matrix. If it exceeds that matrix's rounding error, no
            singular value ends higher than the steps would take it in exact arithmetic.
        rough: Whether bfloat16 is precise enough, on hardware where it is faster.
    """

    steps: tuple[Quintic, ...]
    eps: float = 1e-17
    tight: bool = False
    ridge: float = 0.0
    rough: bool = False


def polar_factor(matrices: Tensor, method: NewtonSchulz) -> Tensor:
    """Approximate the polar factor of a matrix, or of each in a stack, in float32 or float64."""
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    result = torch.empty(stack.shape, dtype=stack.dtype, device=stack.device)
    tall = stack.shape[1] > stack.shape[2]
    sources, targets = (stack.mT, result.mT) if tall else (stack, result)
    size = max(1, BATCH_ENTRIES // stack[0].numel()) if stack.is_cpu else len(stack)
    with torch.autocast(stack.device.type, enabled=False):
        for source, target in zip(sources.split(size), targets.split(size), strict=True):
            _iterate(source, method, target)
    return result.view(matrices.shape)


def _iterate(x: Tensor, method: NewtonSchulz, out: Tensor) -> None:
    """Write the polar factors of a stack of matrices that have no more rows than columns."""
    if method.rough and _gains_from_bfloat16(x):
        norm = torch.linalg.matrix_norm(x, keepdim=True)
        x = (x / norm.clamp(min=method.eps)).bfloat16()
    gram = _symmetric_product(x, x.mT)
    scale = _squared_scale(gram, method)
    gram *= scale
    gram.diagonal(0, 1, 2).add_(method.ridge)
    if x.shape[2] < GRAM_ASPECT * x.shape[1] or not _multiplies_precisely(x):
        x = x * scale.sqrt()
        for index, (a, b, c) in enumerate(method.steps):
            gram = _symmetric_product(x, x.mT) if index else gram
            x = torch.baddbmm(x, _higher_terms(gram, b, c), x, beta=a)
        out.copy_(x)
        return
    first, *restarts = _runs(method.steps)
    factor = _gram_steps(gram, first).mul_(scale.sqrt())
    for steps in restarts:
        x = factor @ x
        factor = _gram_steps(_symmetric_product(x, x.mT), steps)
    if out.is_contiguous():
        torch.bmm(factor, x, out=out)
    else:
        torch.bmm(x.mT, factor.mT, out=out.mT)


def _squared_scale(gram: Tensor, method: NewtonSchulz) -> Tensor:
    """The factor on each Gram matrix that brings its eigenvalues into [0, 1]."""
    energy = gram.diagonal(0, 1, 2).sum(1).view(-1, 1, 1)
    scale = 1 / energy.clamp(min=method.eps**2)
    if method.tight:  # No Gram matrix of trace 1 has a smaller norm than this floor.
        floor = gram.shape[1] ** -0.5
        scale /= torch.linalg.matrix_norm(gram * scale, keepdim=True).clamp(min=floor)
    return scale


def _gram_steps(gram: Tensor, steps: Sequence[Quintic]) -> Tensor:
    """Return the small matrix Q for which the steps turn X into Q·X, from `X·Xᵀ` alone."""
    factor = step = _step_matrix(gram, *steps[0])
    for coefficients in steps[1:]:
        gram = _symmetric_product(_symmetric_product(step, gram), step)
        step = _step_matrix(gram, *coefficients)
        factor = torch.bmm(step, factor)  # Mirroring half of it would spread its rounding errors.
    return factor


def _step_matrix(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """`a + b·R + c·R²`."""
    step = _higher_terms(gram, b, c)
    step.diagonal(0, 1, 2).add_(a)
    return step


def _higher_terms(gram: Tensor, b: float, c: float) -> Tensor:
    """`b·R + c·R²`."""
    if not _splits(gram):
        return torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    return _symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b)


def _runs(steps: Sequence[Quintic]) -> Iterator[list[Quintic]]:
    """Split the steps where the Gram matrix must be computed afresh."""
    run: list[Quintic] = []
    for step in steps:
        if run and abs(math.prod(a for a, _, _ in (*run, step))) > GRAM_GAIN:
            yield run
            run = []
        run.append(step)
    yield run


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two stacks whose products are symmetric, computing little more than a triangle."""
    if not _splits(left):
        return torch.bmm(left, right)
    count, side, _ = left.shape
    product = left.new_empty(count, side, side)
    for start in range(0, side, STRIP):
        stop = start + STRIP
        strip = torch.bmm(left[:, start:stop], right[:, :, start:])
        product[:, start:stop, start:] = strip
        product[:, stop:, start:stop] = strip[:, :, STRIP:].mT
    return product


def _splits(x: Tensor) -> bool:
    """Whether the arithmetic that symmetry saves is worth the further calls."""
    return x.is_cpu and x.dtype != torch.bfloat16 and x.shape[1] >= 2 * STRIP


def _multiplies_precisely(x: Tensor) -> bool:
    """Whether products keep the 24 bits without which steps on the Gram matrix diverge."""
    if x.dtype != torch.float32:
        return x.dtype == torch.float64
    backend = torch.backends.mkldnn if x.is_cpu else torch.backends.cuda
    precision = backend.matmul.fp32_precision  # type: ignore[attr-defined]
    if precision == "tf32" and x.is_cpu:
        return not cpu_has_bfloat16()  # Older CPUs ignore the request.
    return precision in ("none", "ieee")


def _gains_from_bfloat16(x: Tensor) -> bool:
    """Whether direct steps in bfloat16 are faster than the best steps in float32."""
    _, short, long = x.shape
    if x.dtype != torch.float32 or short < STRIP:
        return False
    if x.is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return x.is_cpu and long < 4 * short and cpu_has_bfloat16()
