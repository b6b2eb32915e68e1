"""The polar factor of a matrix, by Newton-Schulz steps.

The polar factor of `X = U·S·Vᵀ` is `U·Vᵀ`. A Newton-Schulz step `X ← (a + b·R + c·R²)·X`, where
`R = X·Xᵀ`, maps each singular value s to `a·s + b·s³ + c·s⁵` and keeps the singular vectors. A few
such steps bring the singular values near 1, at the cost of matrix products alone.

A long matrix need not take part in every step. If P is a step's polynomial in R, the next Gram
matrix is `P·R·P`, so the steps run on small squares and X is multiplied once, at the end. This
squares the condition number: it is safe in float32, and diverges in bfloat16.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wolfling.linalg import products
from wolfling.linalg.products import quadratic, symmetric_product
from wolfling.linalg.quintics import Quintic

GRAM_ASPECT = 1.5
"""From this ratio of the sides, steps on the Gram matrix take less arithmetic than direct ones."""
GRAM_GAIN = 1000
"""How far steps on one Gram matrix may stretch a singular value, and so its rounding error."""
SMALL_SIDE = 64
"""Up to this short side, calls cost more than arithmetic, so it pays most to share them."""
BATCH_ENTRIES = 2**18
"""On a CPU, matrices share calls until their Gram matrices have this many entries."""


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


Route = Callable[[list[Tensor], NewtonSchulz], Sequence[Tensor]]


def polar_factors(stacks: Sequence[Tensor], method: NewtonSchulz) -> list[Tensor]:
    """Approximate the polar factor of every matrix in some stacks of float32 or float64."""
    wide = [x.mT if x.shape[1] > x.shape[2] else x for x in stacks]
    alike: dict[tuple[Route, Hashable], list[int]] = defaultdict(list)
    for index, x in enumerate(wide):
        route = _route(x, method)
        sides = x.shape[1] if route is _on_gram else x.shape[1:]
        alike[route, (sides, x.dtype, x.device)].append(index)
    results: dict[int, Tensor] = {}
    for (route, _), indices in alike.items():
        first = wide[indices[0]]
        size = max(1, BATCH_ENTRIES // first.shape[1] ** 2) if first.is_cpu else len(indices)
        with torch.autocast(first.device.type, enabled=False):
            for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
                results.update(zip(batch, route([wide[i] for i in batch], method), strict=True))
    return [results[i] if wide[i] is x else results[i].mT for i, x in enumerate(stacks)]


def _route(x: Tensor, method: NewtonSchulz) -> Route:
    """Choose the fastest way to take the steps that is precise enough."""
    _, short, long = x.shape
    may_round = method.rough and x.dtype == torch.float32 and short > SMALL_SIDE
    if may_round and (long < 4 * short or not x.is_cpu) and products.has_fast_bfloat16(x):
        return _in_bfloat16
    gram_pays = long >= GRAM_ASPECT * short or short <= SMALL_SIDE
    return _on_gram if gram_pays and products.multiplies_precisely(x) else _directly


def _on_gram(stacks: list[Tensor], method: NewtonSchulz) -> list[Tensor]:
    """Take the steps on the Gram matrices, which need only their short side in common."""
    counts = [len(x) for x in stacks]
    for index, steps in enumerate(_runs(method.steps)):
        gram = _joined([symmetric_product(x, x.mT) for x in stacks])
        scale = 1 if index else _normalize(gram, method)
        factors = _gram_steps(gram, steps).mul_(scale).split_with_sizes(counts)
        stacks = list(map(_product_laid_out_alike, factors, stacks))
    return stacks


def _directly(stacks: list[Tensor], method: NewtonSchulz) -> Sequence[Tensor]:
    """Take the steps on the matrices themselves, which have one shape."""
    x = _joined(stacks)
    gram = symmetric_product(x, x.mT)
    x = x * _normalize(gram, method)
    return _direct_steps(x, gram, method.steps).split_with_sizes([len(x) for x in stacks])


def _in_bfloat16(stacks: list[Tensor], method: NewtonSchulz) -> Sequence[Tensor]:
    """Take direct steps as `torch.optim.Muon` does, though the scaling is in full precision."""
    x = _joined(stacks)
    x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=method.eps)).bfloat16()
    x = _direct_steps(x, x @ x.mT, method.steps)
    return x.float().split_with_sizes([len(x) for x in stacks])


def _normalize(gram: Tensor, method: NewtonSchulz) -> Tensor:
    """Bring the Gram matrices' eigenvalues into [0, 1], and return the factor that this is on X."""
    diagonal = gram.diagonal(0, 1, 2)
    squared_norm = diagonal.sum(1).view(-1, 1, 1).clamp_(min=method.eps**2)
    gram.div_(squared_norm).nan_to_num_(0)  # A matrix too large to square gives 0, as in torch.
    if method.tight:  # No Gram matrix of trace 1 has a smaller norm than the floor here.
        rest = torch.linalg.matrix_norm(gram, keepdim=True).clamp_(min=gram.shape[1] ** -0.5)
        gram /= rest
        squared_norm *= rest
    if method.ridge:
        diagonal += method.ridge
    return squared_norm.rsqrt_()


def _direct_steps(x: Tensor, gram: Tensor, steps: Sequence[Quintic]) -> Tensor:
    for index, (a, b, c) in enumerate(steps):
        gram = symmetric_product(x, x.mT) if index else gram
        x = torch.baddbmm(x, quadratic(gram, b, c), x, beta=a)
    return x


def _gram_steps(gram: Tensor, steps: Sequence[Quintic]) -> Tensor:
    """Return the small matrix Q for which the steps turn X into Q·X."""
    factor = step = _polynomial(gram, *steps[0])
    for coefficients in steps[1:]:
        gram = symmetric_product(symmetric_product(step, gram), step)
        step = _polynomial(gram, *coefficients)
        factor = torch.bmm(step, factor)  # Mirroring half of it would spread its rounding errors.
    return factor


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    step = quadratic(gram, b, c)
    step.diagonal(0, 1, 2).add_(a)
    return step


def _runs(steps: Sequence[Quintic]) -> Iterator[list[Quintic]]:
    """Split the steps where the Gram matrix must be computed afresh."""
    run: list[Quintic] = []
    for step in steps:
        if run and abs(math.prod(a for a, _, _ in (*run, step))) > GRAM_GAIN:
            yield run
            run = []
        run.append(step)
    yield run


def _product_laid_out_alike(factor: Tensor, x: Tensor) -> Tensor:
    """Return `factor·X`, transposed in memory if X is."""
    return torch.bmm(factor, x) if x.is_contiguous() else torch.bmm(x.mT, factor.mT).mT


def _joined(stacks: list[Tensor]) -> Tensor:
    return torch.cat(stacks) if len(stacks) > 1 else stacks[0]
