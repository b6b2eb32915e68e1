"""The polar factor of a matrix, by Newton-Schulz steps.

The polar factor of `X = U·S·Vᵀ` is `U·Vᵀ`. A Newton-Schulz step `X ← X·(a + b·R + c·R²)`, where
`R = Xᵀ·X`, maps each singular value s to `a·s + b·s³ + c·s⁵` and keeps the singular vectors. A few
such steps bring the singular values near 1, at the cost of matrix products alone.

A long matrix need not take part in every step. If P is a step's polynomial in R, the next Gram
matrix is `P·R·P`, so the steps run on small squares and X is multiplied once, at the end. This
squares the condition number: it is safe in float32, and diverges in bfloat16.

The steps are written once, in `Products`, which torch carries out or a kernel's recorder lists.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from wolfling.linalg.quintics import Quintic

GRAM_ASPECT = 1.5
"""From this ratio of the sides, steps on the Gram matrix take less arithmetic than direct ones."""
GRAM_GAIN = 1000
"""How far steps on one Gram matrix may stretch a singular value, and so its rounding error."""

Matrix = TypeVar("Matrix")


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


class Products(Protocol[Matrix]):
    """The operations that the steps need. `kernels.sequences.recording.Recorder` describes them."""

    def gram(self, x: Matrix) -> Matrix: ...

    def product(
        self,
        left: Matrix,
        right: Matrix,
        alpha: float = 1,
        beta: float = 0,
        gamma: float = 0,
        is_symmetric: bool = False,
    ) -> Matrix: ...

    def normalize(
        self, x: Matrix, gram: Matrix, eps: float, tight: bool, ridge: float
    ) -> tuple[Matrix, Matrix]: ...


def polar_factor(on: Products[Matrix], x: Matrix, method: NewtonSchulz, on_gram: bool) -> Matrix:
    """Take the steps on a matrix with no fewer rows than columns.

    Args:
        on_gram: Take several steps on one Gram matrix, which needs float32's precision.
    """
    x, gram = on.normalize(x, on.gram(x), method.eps, method.tight, method.ridge)
    runs = _runs(method.steps) if on_gram else ([step] for step in method.steps)
    for index, steps in enumerate(runs):
        if index:
            gram = on.gram(x)
        if on_gram:
            x = on.product(x, _factor(on, gram, steps))
        else:
            ((a, b, c),) = steps
            x = on.product(x, on.product(gram, gram, alpha=c, beta=b, is_symmetric=True), beta=a)
    return x


def _factor(on: Products[Matrix], gram: Matrix, steps: Sequence[Quintic]) -> Matrix:
    """Return the small matrix Q for which the steps turn X into X·Q."""

    def polynomial(gram: Matrix, a: float, b: float, c: float) -> Matrix:
        return on.product(gram, gram, alpha=c, beta=b, gamma=a, is_symmetric=True)

    factor = step = polynomial(gram, *steps[0])
    for coefficients in steps[1:]:
        gram = on.product(on.product(step, gram, is_symmetric=True), step, is_symmetric=True)
        step = polynomial(gram, *coefficients)
        factor = on.product(factor, step)  # Mirroring half of it would spread its rounding errors.
    return factor


def _runs(steps: Sequence[Quintic]) -> Iterator[list[Quintic]]:
    """Split the steps where the Gram matrix must be computed afresh."""
    run: list[Quintic] = []
    for step in steps:
        if run and abs(math.prod(a for a, _, _ in (*run, step))) > GRAM_GAIN:
            yield run
            run = []
        run.append(step)
    yield run
