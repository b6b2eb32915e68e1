"""How much each row and each output of a map matters to the model's outputs.

A random direction, drawn from the curvature of the divergence, is sent back through the tapes. The
squares of the gradients that it leaves estimate that curvature at each map, without any labels.
Padding gets no gradient, however the model masks it, and so it is left out.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wolfling.compress.divergence import as_rows, random_direction
from wolfling.compress.reconstruction.maps import LinearMap, Use
from wolfling.compress.reconstruction.tape import Replay, Tape


class Sensitivity(NamedTuple):
    """The squared gradients of one use, summed for each row and for each (group, output)."""

    rows: Tensor
    outputs: Tensor


def sensitivities(
    tapes: Sequence[Tape], maps: Sequence[LinearMap], advance: Callable[[], object]
) -> dict[Use, Sensitivity] | None:
    """Return the sensitivity of each use that the outputs depend on.

    There is none if the model cannot be differentiated, as when it returns only integers.
    """
    uses: dict[int, dict[int, Use]] = defaultdict(dict)
    for use in (use for linear in maps for use in linear.uses):
        uses[use.tape][use.position] = use
    found: dict[Use, Sensitivity] = {}
    for number, tape in enumerate(tapes):
        try:
            found |= _on_tape(tape, uses[number])
        except RuntimeError:  # An operation has no derivative, or edits what that needs.
            return None
        advance()
    return found or None


def even_sensitivities(maps: Sequence[LinearMap]) -> dict[Use, Sensitivity]:
    """Count all rows and outputs alike."""
    return {
        use: Sensitivity(
            torch.ones(use.product.rows),
            torch.ones(linear.weight.shape[:2], device=linear.weight.base.device),
        )
        for linear in maps
        for use in linear.uses
    }


def _on_tape(tape: Tape, uses: dict[int, Use]) -> dict[Use, Sensitivity]:
    found = {}
    anchor = torch.zeros((), requires_grad=True)  # So that every product gets a gradient.

    def note(use: Use, gradient: Tensor | None) -> None:
        if gradient is not None:
            squares = use.product.results(gradient).float().square().nan_to_num_(0, 0)
            found[use] = Sensitivity(squares.sum((1, 2)).cpu(), squares.sum(0))

    def watched(use: Use, result: Tensor) -> Tensor:
        result = result + anchor
        result.register_hook(partial(note, use))
        return result

    replay = Replay(tape, {})
    # A run without gradients may edit in place what the derivatives need.
    copies = torch.autograd.graph.saved_tensors_hooks(_copy_if_computed, lambda saved: saved)
    with torch.enable_grad(), copies:
        for position in range(len(tape.steps)):
            replay.run_step(partial(watched, uses[position]) if position in uses else None)
        outputs = [replay.value(slot) for slot in tape.outputs]
        rows = [as_rows(x, tape.example) for x in outputs if x.requires_grad]
    if any(x.isnan().any() for x in rows):
        raise ValueError("On data, the model's outputs are NaN. Look for NaN or infinite inputs.")
    if rows := [x for x in rows if x.numel()]:
        # The divergence is a mean, but each tape is to count by its size.
        most = max(map(len, rows)) ** 0.5
        directions = [most * random_direction(x.detach()) for x in rows]
        torch.autograd.grad(rows, anchor, directions, allow_unused=True)
    return found


def _copy_if_computed(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if tensor.requires_grad else tensor
