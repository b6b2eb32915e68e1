"""The reconstruction of one model on one sample."""

from collections.abc import Container, Iterator, Mapping, Sequence

from torch import Tensor, nn
from tqdm.auto import tqdm

from wolfling.compress.reconstruction.admm import Units, fit_columns, prune_map
from wolfling.compress.reconstruction.channels import zero_cheapest
from wolfling.compress.reconstruction.least_squares import LeastSquares
from wolfling.compress.reconstruction.maps import LinearMap, linear_maps
from wolfling.compress.reconstruction.sample import ROWS, Sample
from wolfling.compress.reconstruction.sensitivity import even_sensitivities, sensitivities
from wolfling.compress.reconstruction.split import measure_curve, split
from wolfling.compress.reconstruction.tape import record
from wolfling.compress.reconstruction.walking import Walk
from wolfling.model.channels import Channels
from wolfling.model.tensors import named_tensors

_FEWEST_ROWS = 16
"""A map with fewer is not fitted."""


class Reconstruction:
    """Improves pruned copies of a dense model. What is no map keeps the zeros that it has.

    Args:
        weights: The dense model's weights that may be fitted.
        spared: Its parameters that must not change, beside the other weights.
        progress: A bar, which starts again for each part of the work.
    """

    def __init__(
        self,
        dense: nn.Module,
        sample: Sample,
        weights: Container[Tensor],
        spared: Container[Tensor],
        progress: tqdm,
    ) -> None:
        self._dense, self._progress = named_tensors(dense), progress
        self._start("Tracing", 2 * len(sample.fitting))
        tapes = []
        for example in sample.fitting:
            tapes.append(record(dense, example))
            progress.update()
        movable = {tensor for tensor in self._dense.values() if tensor not in spared}
        maps = linear_maps(tapes, weights, movable)
        found = sensitivities(tapes, maps, progress.update)
        self._can_split = found is not None
        self.walk = Walk(tapes, found or even_sensitivities(maps), sample.examples)
        self.maps = [one for one in maps if self.walk.rows_that_matter(one) >= _FEWEST_ROWS]

    def prune(
        self, pruned: nn.Module, block_axes: Mapping[Tensor, int] | None, uniform: bool
    ) -> None:
        """Choose the zeros of the maps again, as many in all, and fit their other weights.

        Args:
            block_axes: The axis of each dense weight's blocks, or None to go by single weights.
            uniform: Whether each map keeps the number of zeros that it has.
        """
        own = self.counterparts(pruned)
        maps = [one for one in self.maps if block_axes is None or _has_blocks(one, block_axes)]
        units = {one: Units(one.weight.shape, block_axes is not None) for one in maps}
        counts = [units[one].count_nonzero(_weights(one, own).flatten(2)) for one in maps]
        if not uniform and self._can_split and len(maps) > 1:
            problems = self._problems("Measuring", maps, ROWS // 4)
            curves = [measure_curve(problem, units[one]) for one, problem in problems]
            counts = split(curves, sum(counts))
        kept = dict(zip(maps, counts, strict=True))
        for one, problem in self._problems("Fitting", maps, ROWS, own):
            _write(one, own, problem, prune_map(problem, units[one], kept[one]))

    def prune_channels(
        self, pruned: nn.Module, channels: Channels, names: Sequence[str], level: float
    ) -> None:
        """Zero channels in the named weights of a copy that is still dense, and fit the rest."""
        own = self.counterparts(pruned)
        read = {self._dense[s.tensor] for group in channels for s in group.spans if s.reads}
        readers = [one for one in self.maps if one.weight.base in read]
        problems = self._problems("Measuring", readers, ROWS)
        weights = {name: own[self._dense[name]] for name in names}
        zero_cheapest(channels, level, problems, self._dense, weights)
        masks = {one: _weights(one, own).flatten(2) != 0 for one in self.maps}
        for one, problem in self._problems("Fitting", self.maps, ROWS, own):
            _write(one, own, problem, fit_columns(problem, masks[one]))

    def counterparts(self, pruned: nn.Module) -> dict[Tensor, Tensor]:
        """Return a copy's tensor for each of the dense model's."""
        return {self._dense[name]: tensor for name, tensor in named_tensors(pruned).items()}

    def _problems(
        self,
        title: str,
        maps: Sequence[LinearMap],
        rows: int,
        pruned: Mapping[Tensor, Tensor] | None = None,
    ) -> Iterator[tuple[LinearMap, LeastSquares]]:
        """Yield the maps' problems. In `pruned`, each map is dense until its turn."""
        if pruned:
            for one in maps:
                _weights(one, pruned).copy_(one.weight.over(one.weight.base))
        self._start(title, len(maps))
        for posed in self.walk.problems(maps, rows, pruned):
            yield posed
            self._progress.update()

    def _start(self, title: str, total: int) -> None:
        self._progress.set_description(title, refresh=False)
        self._progress.reset(total)


def _weights(linear: LinearMap, tensors: Mapping[Tensor, Tensor]) -> Tensor:
    return linear.weight.over(tensors[linear.weight.base])


def _write(
    linear: LinearMap, tensors: Mapping[Tensor, Tensor], problem: LeastSquares, solution: Tensor
) -> None:
    weights, shift = problem.unscaled(solution)
    if not (weights.isfinite().all() and shift.isfinite().all()):
        raise ValueError("data gives the model values that are NaN or infinite.")
    _weights(linear, tensors).copy_(weights + 0.0)  # That turns −0 into 0.
    if linear.shift:
        vector, sign = linear.shift
        vector.over(tensors[vector.base]).add_(shift, alpha=sign)


def _has_blocks(linear: LinearMap, axes: Mapping[Tensor, int]) -> bool:
    """Tell whether a weight's blocks run along the inputs of its map, and lie within them."""
    base, view = linear.weight.base, linear.uses[0].product.weight
    size, stride = base.shape[axes[base]], base.stride(axes[base])
    return view.shape[2] == size and (size == 1 or view.strides[2] == stride)
