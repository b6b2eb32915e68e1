"""One map's problem: the sparse weights whose results are nearest to the dense model's.

With `X` the inputs, `X₀` the dense model's and `W₀` its weights, it is to minimise

    ‖X·Wᵀ − X₀·W₀ᵀ‖² + λ·‖W − W₀‖²

over a weighted mean of the rows. Inputs are scaled to unit variance, and outputs by their
sensitivity. The damping `λ` grows as the rows get few, which leads back to pruning by magnitude.
"""

from functools import cached_property

import torch
from torch import Tensor

from wolfling._compat import cpu_has_bfloat16

_DAMPING = 0.01
_DAMPING_PER_INPUT = 0.1
"""What each input per row adds to the damping."""

_PRIOR_ROWS = 16
"""The mean variance of the inputs counts as much as this many rows."""

_STRIP = 384


class LeastSquares:
    """The problem, for weights of (groups, outputs, inputs·taps) in the scaled units.

    Args:
        weight: As (groups, outputs, inputs, *taps).
        inputs: As (rows, groups, inputs·taps). They are overwritten, and so are `dense_inputs`.
        dense_inputs: None if they are the same.
        is_centred: Whether the outputs can be shifted, so that means need no weights.

    Attributes:
        dense: `W₀`.
        gram: `XᵀX + λ·I`.
        pull: `((X₀ − X)·W₀ᵀ)ᵀ·X`, if the inputs differ from the dense model's.
        target: What `W·gram` is at the best dense weights.
    """

    def __init__(
        self,
        weight: Tensor,
        *,
        inputs: Tensor,
        dense_inputs: Tensor | None,
        row_weights: Tensor,
        output_weights: Tensor,
        is_centred: bool,
    ) -> None:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        self.shape, self._weight = weight.shape, weight.flatten(2).to(dtype)
        shares = (row_weights / row_weights.sum()).to(dtype)
        rows, roots = 1 / float(shares.square().sum()), shares.sqrt()[:, None]

        x = inputs.to(dtype).transpose(0, 1)
        lost = None  # What the dense weights lose by reading these inputs.
        if dense_inputs is not None:
            drift, rough = dense_inputs.to(dtype).transpose(0, 1).sub_(x), rough_dtype(self._weight)
            lost = (drift.to(rough) @ self._weight.mT.to(rough)).to(dtype)
        self._mean = (shares @ x) * is_centred
        self._mean_lost = 0 if lost is None else (shares @ lost) * is_centred
        x = x.sub_(self._mean[:, None]).mul_(roots)
        gram = gram_of(x)

        variances = gram.diagonal(0, 1, 2)
        if not variances.isfinite().all():
            raise ValueError("data gives the model values that are NaN or infinite.")
        self._input_scales = _scales(variances, _PRIOR_ROWS / (_PRIOR_ROWS + rows))[:, None]
        self._output_scales = _scales(output_weights.to(dtype), 1e-4)[:, :, None]
        self.damping = _DAMPING + _DAMPING_PER_INPUT * x.shape[2] / rows
        self.gram = gram.div_(self._input_scales).div_(self._input_scales.mT)
        self.gram.diagonal(0, 1, 2).add_(self.damping)
        self.dense = self._weight * self._input_scales * self._output_scales
        self.pull: Tensor | None = None
        if lost is not None:
            self.pull = (lost.mul_(roots).mT @ x) * self._output_scales / self._input_scales

    @cached_property
    def target(self) -> Tensor:
        return self.dense @ self.gram + (0 if self.pull is None else self.pull)

    def unscaled(self, solution: Tensor) -> tuple[Tensor, Tensor]:
        """Return a solution as the map's weights, and the shift that its outputs then need."""
        weight = solution / self._input_scales / self._output_scales
        shift = ((self._weight - weight) @ self._mean[:, :, None])[:, :, 0] + self._mean_lost
        return weight.view(self.shape), shift.flatten()


def rough_dtype(matrix: Tensor) -> torch.dtype:
    """Return the fastest type for a product with this matrix, if it needs only two digits."""
    is_faster = matrix.is_cpu and min(matrix.shape[-2:]) >= 256 and cpu_has_bfloat16()
    return torch.bfloat16 if is_faster else matrix.dtype


def inverse(gram: Tensor, added: float = 0) -> Tensor:
    """Invert `gram + added·I`."""
    gram = gram.clone()
    gram.diagonal(0, -2, -1).add_(added)
    return torch.cholesky_inverse(torch.linalg.cholesky(gram))


def _scales(squares: Tensor, prior: float) -> Tensor:
    """Return the roots of some mean squares, after moving them towards their mean."""
    mean = squares.mean()
    return squares.lerp(mean, prior).sqrt() if mean > 0 else torch.ones_like(squares)


def gram_of(x: Tensor) -> Tensor:
    """Return `xᵀx`. Only the strips on and above the diagonal are multiplied out."""
    gram = x.new_empty(len(x), x.shape[2], x.shape[2])
    for start in range(0, x.shape[2], _STRIP):
        own = slice(start, start + _STRIP)
        gram[:, own, start:] = strip = x[:, :, own].mT @ x[:, :, start:]
        gram[:, start:, own] = strip.mT
    return gram
