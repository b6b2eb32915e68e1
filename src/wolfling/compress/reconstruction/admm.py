"""Choose a map's zeros by ADMM (Boža 2024), and fit the rest by conjugate gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wolfling.compress.reconstruction.least_squares import LeastSquares, inverse, rough_dtype
from wolfling.engine.topk import largest
from wolfling.sparsity.blocks import block_sums, spread_blocks

_RISING_ROUNDS, _FINAL_ROUNDS, _GRADIENT_STEPS = 18, 6, 8


class Units:
    """What is kept or removed as one: single weights, or blocks of them.

    Args:
        shape: The map's, as (groups, outputs, inputs, *taps).
    """

    def __init__(self, shape: Sequence[int], by_block: bool) -> None:
        self._inputs, self._by_block = tuple(shape[2:]), by_block

    def sums(self, values: Tensor) -> Tensor:
        """Sum values of (groups, outputs, inputs·taps) over each unit."""
        return block_sums(values.unflatten(2, self._inputs), 2) if self._by_block else values

    def count_nonzero(self, weights: Tensor) -> int:
        return int(self.sums(weights != 0).count_nonzero())

    def strongest(self, weights: Tensor, count: int) -> Tensor:
        """Return a mask of the weights in the units of the largest norm."""
        scores = self.sums(weights.square())
        kept = torch.from_numpy(largest(scores.flatten().cpu().numpy(), count))
        kept = kept.view(scores.shape).to(scores.device)
        if self._by_block:
            return spread_blocks(kept, weights.unflatten(2, self._inputs), 2).flatten(2)
        return kept


class Admm:
    """Alternates between the best dense weights near a sparse guess, and their largest units.

    A weight that is zero at the start stays zero. The products are of changes to the weights, and
    only serve to choose among them, so they may be rough.

    Args:
        pull: As in `LeastSquares`, like `gram` and `dense`.
        penalty: ρ, in units of the inputs' variance. If it is too high the first choice of zeros
            stays, and if it is too low the choice never settles.
    """

    def __init__(
        self, gram: Tensor, dense: Tensor, pull: Tensor | None, units: Units, penalty: float
    ) -> None:
        inverted = inverse(gram, penalty)
        self._dense, self._units, self._allowed = dense, units, dense != 0
        self._base = dense if pull is None else torch.baddbmm(dense, pull, inverted)
        self._step = inverted.mul_(penalty).to(rough_dtype(inverted))
        self._sum = self._base  # The weights plus the dual variable.

    def round(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the next sparse weights, with this many units, and their mask."""
        mask = self._units.strongest(self._sum * self._allowed, count) & self._allowed
        sparse = self._sum * mask
        dual = self._sum - sparse
        change = (sparse - dual).sub_(self._dense).to(self._step.dtype)
        self._sum = dual.add_(self._base).add_(change @ self._step)
        return sparse, mask


def prune_map(problem: LeastSquares, units: Units, count: int) -> Tensor:
    """Return the best weights that keep this many units. The level rises along a cubic."""
    removed = units.count_nonzero(problem.dense) - count
    level = removed / max(1, removed + count)
    admm = Admm(problem.gram, problem.dense, problem.pull, units, penalty=0.25 + 0.3 * level**3)
    for number in range(1, _RISING_ROUNDS + _FINAL_ROUNDS + 1):
        remaining = max(0, 1 - number / _RISING_ROUNDS) ** 3
        sparse, mask = admm.round(count + round(remaining * removed))
    return refine(problem.gram, problem.target, sparse, mask)


def fit_columns(problem: LeastSquares, mask: Tensor) -> Tensor:
    """Return the best weights under a mask that mostly removes complete rows and columns."""
    is_read = mask.any(1, keepdim=True)
    gram = problem.gram * (is_read & is_read.mT)
    gram.diagonal(0, 1, 2).add_(~is_read[:, 0])
    start = problem.target @ inverse(gram) * mask
    return refine(problem.gram, problem.target, start, mask)


def refine(
    gram: Tensor, target: Tensor, weights: Tensor, mask: Tensor, steps: int = _GRADIENT_STEPS
) -> Tensor:
    """Improve the weights under a mask by conjugate gradients, each output on its own."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.vecdot(a, b)[:, :, None]

    direction = residual = (target - weights @ gram) * mask
    size = dot(residual, residual)
    for _ in range(steps):
        curved = (direction @ gram).mul_(mask)
        length = (size / dot(direction, curved)).nan_to_num_(0, 0, 0)
        weights = weights.addcmul(length, direction)
        residual = residual.addcmul(length, curved, value=-1)
        size, previous = dot(residual, residual), size
        direction = residual.addcmul((size / previous).nan_to_num_(0, 0, 0), direction)
    return weights
