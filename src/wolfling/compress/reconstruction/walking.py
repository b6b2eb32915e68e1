"""Go through the maps in order, and pose each one's problem from the activations so far."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from wolfling.compress.reconstruction.least_squares import LeastSquares
from wolfling.compress.reconstruction.maps import LinearMap, Use
from wolfling.compress.reconstruction.sensitivity import Sensitivity
from wolfling.compress.reconstruction.tape import Replay, Tape

_VALUES = 2**26
"""The most inputs that one problem reads, over all its rows."""

_PRIOR_EXAMPLES = 16
"""The mean sensitivity of a map's outputs counts as much as this many examples."""


class Walk:
    """Poses problems on the tapes of a sample.

    Args:
        examples: The number of examples on the tapes.
    """

    def __init__(
        self, tapes: Sequence[Tape], sensitivities: Mapping[Use, Sensitivity], examples: int
    ) -> None:
        self._tapes, self._sensitivities, self._examples = tapes, sensitivities, examples

    def rows_that_matter(self, linear: LinearMap) -> int:
        return sum(int(found.rows.count_nonzero()) for found in self._of(linear).values())

    def problems(
        self, maps: Sequence[LinearMap], rows: int, pruned: Mapping[Tensor, Tensor] | None = None
    ) -> Iterator[tuple[LinearMap, LeastSquares]]:
        """Yield each map with its problem, on at most this many rows.

        Args:
            pruned: The pruned model's tensor for each of the dense model's. The problem is then to
                give the dense model's results from the pruned model's inputs. Write each solution
                to these tensors before asking for the next problem.
        """
        models = [{}] if pruned is None else [{}, pruned]
        for linear, inputs, row_weights in self.inputs(maps, rows, models):
            weight = linear.weight.over(linear.weight.base)
            problem = LeastSquares(
                weight,
                inputs=inputs.pop(),
                dense_inputs=inputs.pop() if inputs else None,
                row_weights=row_weights.to(weight.device),
                output_weights=self._output_weights(linear),
                is_centred=linear.shift is not None,
            )
            yield linear, problem

    def inputs(
        self, maps: Sequence[LinearMap], rows: int, models: Sequence[Mapping[Tensor, Tensor]]
    ) -> Iterator[tuple[LinearMap, list[Tensor], Tensor]]:
        """Yield each map, the same rows of its inputs in each model, and those rows' weights."""
        replays = [[Replay(tape, model) for tape in self._tapes] for model in models]
        for linear, stops in zip(maps, self._stops(maps), strict=True):
            chosen, row_weights = self._choose_rows(linear, rows)
            yield linear, [_gather(linear, chosen, own, stops) for own in replays], row_weights

    def _of(self, linear: LinearMap) -> dict[Use, Sensitivity]:
        return {use: self._sensitivities[use] for use in linear.uses if use in self._sensitivities}

    def _stops(self, maps: Sequence[LinearMap]) -> list[list[int]]:
        """Return for each map where each tape first uses that map or a later one."""
        stops, current = [], [len(tape.steps) for tape in self._tapes]
        for linear in reversed(maps):
            for use in linear.uses:
                current[use.tape] = min(current[use.tape], use.position)
            stops.append(current.copy())
        return stops[::-1]

    def _choose_rows(self, linear: LinearMap, most: int) -> tuple[dict[Use, Tensor], Tensor]:
        """Draw from the rows that matter. Return each use's, and the weights of them all.

        A row weighs by its gradient's norm. By the square, a few rows would outweigh the rest.
        """
        found = self._of(linear)
        squares = torch.cat([one.rows for one in found.values()])
        groups, _, *inputs = linear.weight.shape
        most = min(most, _VALUES // torch.Size([groups, *inputs]).numel())
        candidates = squares.nonzero()[:, 0]
        is_chosen = torch.zeros(len(squares), dtype=torch.bool)
        is_chosen[candidates[torch.randperm(len(candidates))[:most]]] = True
        masks = is_chosen.split([use.product.rows for use in found])
        chosen = {use: mask.nonzero()[:, 0] for use, mask in zip(found, masks, strict=True)}
        return {use: rows for use, rows in chosen.items() if len(rows)}, squares[is_chosen].sqrt()

    def _output_weights(self, linear: LinearMap) -> Tensor:
        """An output that a few examples do not need may still matter to others."""
        sums = torch.stack([one.outputs for one in self._of(linear).values()]).sum(0)
        return sums.lerp(sums.mean(), _PRIOR_EXAMPLES / (_PRIOR_EXAMPLES + self._examples))


def _gather(
    linear: LinearMap, chosen: Mapping[Use, Tensor], replays: list[Replay], stops: list[int]
) -> Tensor:
    """Gather rows of inputs. To reach a use that follows an unfitted map, a copy runs ahead."""
    by_tape: dict[int, list[Use]] = defaultdict(list)
    for use in chosen:
        by_tape[use.tape].append(use)
    gathered = []
    for tape, uses in by_tape.items():
        replay = replays[tape]
        replay.run_to(stops[tape])
        if uses[-1].position > replay.position:
            replay = replay.fork()
        for use in uses:
            replay.run_to(use.position)
            operand = replay.value(use.product.operand)
            rows = use.product.inputs(operand, chosen[use].to(operand.device))
            gathered.append(rows[:, :, linear.inputs].flatten(2))
    return torch.cat(gathered)
