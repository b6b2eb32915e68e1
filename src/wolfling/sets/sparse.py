"""The balls that drive weights, or entire filters, to zero."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from wolfling import ops
from wolfling.ops import Value
from wolfling.sets import k_support
from wolfling.sets.base import unit_length, wide
from wolfling.sets.registry import register_set
from wolfling.sets.roots import find_root
from wolfling.sets.shaping import FractionBall, as_matrix


@register_set("KSparse")
@dataclass(frozen=True)
class KSparse(FractionBall):
    """The convex hull of the tensors with k entries of `±radius/√k` (Pokutta et al. 2020).

    It encourages sparse weights of equal size.

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`, and `min_size`: it
    applies to tensors with two or more dimensions and more entries than that.

    Args:
        fraction: The share of the entries that a vertex keeps, rounded up to an integer k.

    Examples:
        >>> wf.KSparse(0.5, radius=1).lmo(torch.tensor([1.0, -3.0]))
        tensor([0., 1.])
    """

    scale: float = field(default=1.5, kw_only=True)

    def norm(self, x: Tensor) -> Tensor:
        magnitudes, root_k = wide(x).abs(), math.sqrt(self.k(x.numel()))
        return torch.maximum(magnitudes.max() * root_k, magnitudes.sum() / root_k)

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        threshold, share, k, _ = ops.topk_stats(descent := -direction, self.fraction)
        return among_largest(ops.sign(descent), descent, threshold, share) * (1 / ops.sqrt(k))

    def project(self, x: Tensor) -> Tensor:
        k, magnitudes = self.k(x.numel()), wide(x).abs()
        cap = self.absolute_radius() / math.sqrt(k)

        def excess(drop: float) -> float:
            return float((magnitudes - drop).clamp_(0, cap).sum()) - k * cap

        drop = find_root(excess, 0, float(magnitudes.max())) if excess(0) > 0 else 0
        return (magnitudes - drop).clamp_(0, cap).copysign(x).to(x.dtype)


@register_set("KSupport")
@dataclass(frozen=True)
class KSupport(FractionBall):
    """The convex hull of the tensors with k entries and L2 norm `radius` (Argyriou et al. 2012).

    Training in it gives one model that can be pruned to many levels.

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`, and `min_size`: it
    applies to tensors with two or more dimensions and more entries than that.

    Args:
        fraction: The share of the entries that a vertex keeps, rounded up to an integer k.

    Examples:
        >>> wf.KSupport(0.5, radius=5).lmo(torch.tensor([1.0, -3.0, -4.0, 2.0]))
        tensor([0., 3., 4., 0.])
    """

    scale: float = field(default=1.5, kw_only=True)

    def norm(self, x: Tensor) -> Tensor:
        return k_support.norm(x.abs(), self.k(x.numel()))

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        threshold, share, _, squares = ops.topk_stats(descent := -direction, self.fraction)
        return among_largest(unit_length(descent, ops.sqrt(squares)), descent, threshold, share)

    def project(self, x: Tensor) -> Tensor:
        nearest = k_support.project(wide(x).abs(), self.k(x.numel()), self.absolute_radius())
        return nearest.copysign(x).to(x.dtype)


@register_set("GroupKSupport")
@dataclass(frozen=True)
class GroupKSupport(FractionBall):
    """`KSupport` over filters, the slices along the first dimension. It zeroes entire filters.

    It also takes [`Ball`][wolfling.Ball]'s `radius`, `scale` and `ramp`, and `min_size`: it
    applies to tensors with two or more dimensions and more entries than that.

    Args:
        fraction: The share of the filters that a vertex keeps, rounded up to an integer k.

    Examples:
        >>> direction = torch.tensor([[-3.0, -4.0], [-1.0, -1.0]])
        >>> wf.GroupKSupport(0.5, radius=5).lmo(direction).tolist()
        [[3.0, 4.0], [0.0, 0.0]]
    """

    scale: float = field(default=1, kw_only=True)

    def norm(self, x: Tensor) -> Tensor:
        return k_support.norm(filter_lengths(wide(x)), self.k(len(x)))

    def unit_lmo(self, direction: Value, warm: Value = None) -> Value:
        def oracle(descent: Tensor) -> Tensor:
            # Of filters that tie, the earliest are kept.
            lengths, order = filter_lengths(descent).sort(descending=True, stable=True)
            k = self.k(len(descent))
            kept = torch.zeros_like(lengths).index_fill_(0, order[:k], 1)
            return scale_filters(descent, unit_length(kept, torch.linalg.vector_norm(lengths[:k])))

        return ops.call_torch(oracle, -direction)

    def project(self, x: Tensor) -> Tensor:
        lengths = filter_lengths(wide(x))
        nearest = k_support.project(lengths, self.k(len(x)), self.absolute_radius())
        return scale_filters(x, ops.ratio(nearest, lengths))


def among_largest(values: Value, x: Value, threshold: Value, share: Value) -> Value:
    """Keep `values` where `|x|` is above the threshold, and a share of them where it ties."""
    tied = ops.where(abs(x) == threshold, share * values, 0.0)
    return ops.where(abs(x) > threshold, values, tied)


def filter_lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(as_matrix(x), dim=1)


def scale_filters(x: Tensor, factors: Tensor) -> Tensor:
    return x * factors.to(x.dtype).view(-1, *[1] * (x.ndim - 1))
