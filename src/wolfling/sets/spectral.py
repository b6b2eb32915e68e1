"""The balls that bound a matrix's singular values. A kernel is a matrix of shape (out, rest)."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from wolfling import ops
from wolfling.linalg import (
    NewtonSchulz,
    optimal_steps,
    orthogonalize,
    singular_vectors,
    squared_singular_values,
)
from wolfling.linalg.polar import swap_inputs_and_outputs as swap_inputs_and_outputs
from wolfling.ops import Value
from wolfling.ranges import NON_NEGATIVE, Range
from wolfling.sets import k_support
from wolfling.sets.base import typical_bound, unit_length, wide
from wolfling.sets.lp import L1Ball
from wolfling.sets.registry import register_set
from wolfling.sets.shaping import FractionBall, LayerBall, as_matrix


class LowRankBall(LayerBall):
    """A ball whose vertices are the matrices of rank k and unit Frobenius norm."""

    @abstractmethod
    def k(self, total: int) -> int: ...

    def norm(self, x: Tensor) -> Tensor:
        values = torch.linalg.svdvals(wide(as_matrix(x)))
        return k_support.norm(values, self.k(len(values)))

    def warm_start_shape(self, shape: torch.Size) -> tuple[int, ...]:
        side = min(shape[0], math.prod(shape[1:]))
        return side, self.k(side)

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        def oracle(descent: Tensor, warm: Tensor | None) -> Tensor:
            return on_short_side(descent, lambda matrix: self.leading_part(matrix, warm))

        return ops.call_torch(oracle, -direction, warm)

    def leading_part(self, matrix: Tensor, warm: Tensor | None) -> Tensor:
        """The part of `matrix` in its top k singular directions, at unit length.

        From a warm start, one block power iteration finds the directions. However rough they
        are, the result has rank k and so lies in the ball.
        """
        if warm is None:
            basis = singular_vectors(wide(matrix))[:, : self.k(len(matrix))].to(matrix.dtype)
        else:
            # The nudge starts the iteration, and frees it from a subspace that has stopped leading.
            nudge = torch.arange(warm.numel(), device=warm.device).view(warm.shape).square().cos()
            across = (warm + 1e-4 * nudge).mT @ matrix
            across = ops.ratio(across, across.abs().max())
            basis = warm.copy_(torch.linalg.qr(matrix @ across.mT).Q.nan_to_num(0, 0, 0))
        rows = basis.mT @ matrix
        return basis @ unit_length(rows, ops.norm(rows))


@register_set("NuclearBall")
@dataclass(frozen=True, kw_only=True)
class NuclearBall(LowRankBall):
    """The matrices whose singular values sum to at most the radius. It encourages low rank.

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`, and `min_size`: it
    applies to tensors with two or more dimensions and more entries than that.

    Examples:
        >>> matrix = torch.diag(torch.tensor([3.0, 1.0]))
        >>> wf.NuclearBall(radius=2).project(matrix).diagonal()
        tensor([2., 0.])
    """

    def k(self, total: int) -> int:
        return 1

    def size(self, x: Tensor) -> float:
        short, long = sorted(as_matrix(x).shape)
        typical_value = typical_bound(x) * math.sqrt((long - short / 4) / 3)
        return max(float(self.norm(x)), short * typical_value)

    def project(self, x: Tensor) -> Tensor:
        return with_singular_values(x, L1Ball(radius=self.absolute_radius()).project)


@register_set("SpectralKSupport")
@dataclass(frozen=True)
class SpectralKSupport(FractionBall, LowRankBall):
    """`KSupport` over singular values. This is the set for a model that is to be factorized.

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`, and `min_size`: it
    applies to tensors with two or more dimensions and more entries than that.

    Args:
        fraction: The share of the singular values that a vertex keeps, rounded up to k of them.

    Examples:
        >>> vertex = wf.SpectralKSupport(0.25, radius=1).lmo(torch.randn(8, 8))
        >>> int(torch.linalg.matrix_rank(vertex))
        2
    """

    scale: float = field(default=1, kw_only=True)

    def project(self, x: Tensor) -> Tensor:
        radius = self.absolute_radius()
        return with_singular_values(x, lambda z: k_support.project(z, self.k(len(z)), radius))


@register_set("SpectralBall")
@dataclass(frozen=True, kw_only=True)
class SpectralBall(LayerBall):
    """No singular value exceeds the radius, which bounds a layer's Lipschitz constant.

    The oracle approximates the direction's polar factor from inside the ball. Each singular value
    of the direction that is at least 1% of its Frobenius norm ends within 1.5% of the radius, and
    smaller ones may fall short. In float64, those of 0.1% end within a millionth.

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`, and `min_size`: it
    applies to tensors with two or more dimensions and more entries than that.

    Args:
        block_rows: Make the oracle far cheaper on a large matrix, and rougher. It cuts the rows
            into k equal blocks of at most this many, and takes the polar factor of each. Dividing
            them by √k keeps the answer in the ball.
        transposed_groups: Unless it is 0, a tensor has its inputs first and its outputs second, as
            in a transposed convolution with this many groups.

    Examples:
        >>> matrix = torch.diag(torch.tensor([3.0, 1.0]))
        >>> wf.SpectralBall(radius=2).project(matrix).diagonal()
        tensor([2., 1.])
    """

    scale: float = 3
    block_rows: int | None = None
    transposed_groups: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_rows is not None:
            object.__setattr__(
                self, "block_rows", int(Range(1).check("block_rows", self.block_rows))
            )
        groups = int(NON_NEGATIVE.check("transposed_groups", self.transposed_groups))
        object.__setattr__(self, "transposed_groups", groups)

    def norm(self, x: Tensor) -> Tensor:
        return squared_singular_values(wide(as_matrix(self._turned(x))))[0].sqrt()

    def size(self, x: Tensor) -> float:
        matrix = as_matrix(self._turned(x))
        edge = sum(math.sqrt(side / 3) for side in matrix.shape)
        return max(float(self.norm(x)), typical_bound(matrix) * edge)

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        return ops.call_torch(self._vertices, -direction, batched=True)

    def project(self, x: Tensor) -> Tensor:
        radius = self.absolute_radius()
        return self._turned(with_singular_values(self._turned(x), lambda z: z.clamp(max=radius)))

    def _vertices(self, descents: list[Tensor]) -> list[Tensor]:
        """The points of the unit ball whose inner products with these are largest."""
        method = _from_inside(descents[0].dtype)
        factors = orthogonalize(
            list(map(self._turned, descents)), method, block_rows=self.block_rows
        )
        if self.block_rows:
            for factor in factors:
                factor /= math.sqrt(math.ceil(len(factor) / self.block_rows))
        return list(map(self._turned, factors))

    def _turned(self, x: Tensor) -> Tensor:
        """Give a tensor a row for each output, or give such a tensor its own layout back."""
        return swap_inputs_and_outputs(x, self.transposed_groups) if self.transposed_groups else x


@cache
def _from_inside(dtype: torch.dtype) -> NewtonSchulz:
    """The steps that take no singular value past 1."""
    if dtype == torch.float64:
        return NewtonSchulz(optimal_steps(1e-3, 8), tight=True)
    *steps, (a, b, c) = optimal_steps(4e-3, 5)
    room = 0.999  # For the rounding errors of the last products.
    return NewtonSchulz((*steps, (room * a, room * b, room * c)), tight=True, ridge=2e-6)


def on_short_side(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to `x` as a matrix with no more rows than columns."""
    matrix = as_matrix(x)
    is_wide = len(matrix) <= matrix.shape[1]
    return (function(matrix) if is_wide else function(matrix.mT).mT).reshape(x.shape)


def with_singular_values(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    def rebuild(matrix: Tensor) -> Tensor:
        basis = singular_vectors(wide(matrix))
        rows = basis.mT @ wide(matrix)
        values = rows.norm(dim=1)
        changed = change(values)
        if torch.equal(changed, values):
            return matrix.clone()
        kept = changed > 0
        return ((basis[:, kept] * (changed / values)[kept]) @ rows[kept]).to(matrix.dtype)

    return on_short_side(x, rebuild)
