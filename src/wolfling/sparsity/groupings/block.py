"""Blocks: four neighbouring inputs of one output, or in a convolution four input channels at a tap.

That is what one lane of an int8 dot product takes. Where the inputs are no multiple of four, each
output's last block is short. A tensor of blocks has its weights' shape, but for the input axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wolfling import ops
from wolfling.engine import shards
from wolfling.engine.bucket import Arguments, Mask, Outputs
from wolfling.engine.entry import StepTensors
from wolfling.engine.plan import Plan
from wolfling.engine.topk import kth_largest
from wolfling.methods.base import Phase
from wolfling.methods.spec import StepSpec
from wolfling.model.layers import Kind
from wolfling.model.matrices import Matrix
from wolfling.ops import Value
from wolfling.rules.base import Options, Slot, State
from wolfling.sparsity.groupings.base import Grouping, Pools, Thresholds
from wolfling.sparsity.straight_through import StraightThrough, score, track, write_kept

BLOCK_SIZE = 4
_SCORES = "block_scores"


def input_axis(matrix: Matrix) -> int:
    """Return the axis along which a matrix's blocks run. In a stack of matrices it is the last."""
    return matrix.tensor.ndim - 1 if matrix.kind is Kind.OTHER else 1 - matrix.output_axis


def block_sums(values: Tensor, axis: int) -> Tensor:
    """Return the sum of each block."""
    first, *others = _members(values, axis)
    sums = first.clone(memory_format=torch.contiguous_format)
    for member in others:
        sums.narrow(axis, 0, member.shape[axis]).add_(member)
    return sums


def block_norms(values: Tensor, axis: int) -> Tensor:
    """Return the L2 norm of each block, in at least single precision."""
    working = torch.promote_types(values.dtype, torch.float32)
    return block_sums(values.detach().to(working).square(), axis).sqrt_()


def spread_blocks(blocks: Tensor, like: Tensor, axis: int) -> Tensor:
    """Return a tensor of the shape and layout of `like`, in which each entry has its block's."""
    spread = torch.empty_like(like, dtype=blocks.dtype)
    for member in _members(spread, axis):
        member.copy_(blocks.narrow(axis, 0, member.shape[axis]))
    return spread


def _members(values: Tensor, axis: int) -> list[Tensor]:
    """View the first entry of every block, then the second, and so on."""
    return [
        values[(slice(None),) * axis + (slice(i, None, BLOCK_SIZE),)] for i in range(BLOCK_SIZE)
    ]


def _axis_of(blocks: Tensor, weight: Tensor) -> int:
    """Tell the input axis from the shapes. If they are equal, each weight is a block."""
    differs = [one != other for one, other in zip(blocks.shape, weight.shape, strict=True)]
    return differs.index(True) if any(differs) else weight.shape.index(1)


def score_blocks(spec: StepSpec, s: State, o: Options) -> dict[str, Value]:
    """Store the norm of each block's scores."""
    scores = score(spec, s, s["weight"] + s["owed"])
    return {"squares": ops.dot(ops.call_torch(_store_norms, scores * scores, s[_SCORES]), 1)}


def _store_norms(squares: Tensor, blocks: Tensor) -> Tensor:
    blocks.copy_(block_sums(squares, _axis_of(blocks, squares)).sqrt_().float())
    return squares


def keep_blocks(spec: StepSpec, s: State, o: Options) -> dict[str, Value]:
    """Keep the blocks that score above the threshold, or at it before the index `ties`."""
    threshold = s.argument("threshold")
    scores = ops.call_torch(_spread_scores, s["weight"], s[_SCORES], threshold, s.argument("ties"))
    return write_kept(spec, s, o, s["weight"] + s["owed"], scores, is_removed=scores < threshold)


def _spread_scores(weight: Tensor, blocks: Tensor, threshold: float, ties: float) -> Tensor:
    """Give each weight its block's score, or 0 if the block has lost a tie."""
    if ties < blocks.numel():
        later = blocks.view(-1)[int(ties) :]
        later.masked_fill_(later == threshold, 0)
    return spread_blocks(blocks, weight, _axis_of(blocks, weight))


@dataclass(frozen=True)
class SparseBlocks(StraightThrough):
    """The method of `Sparsity(by="block")`, for tensors whose blocks run along `axis`."""

    axis: int = 1

    @property
    def slots(self) -> dict[str, Slot]:
        return super().slots | {_SCORES: Slot(self._shape_of_blocks)}

    @property
    def later_phases(self) -> tuple[Phase, ...]:
        return score_blocks, keep_blocks, track

    def _shape_of_blocks(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(-(-n // BLOCK_SIZE) if i == self.axis else n for i, n in enumerate(shape))


class Blocks(Grouping):
    """Every process scores the unsharded tensors, as a shard may end inside a block."""

    def count(self, tensors: StepTensors, position: int) -> int:
        return tensors.states[position][_SCORES].numel()

    def count_nonzero(self, tensors: StepTensors, position: int) -> int:
        weight = shards.gather(tensors.params[position])
        axis = _axis_of(tensors.states[position][_SCORES], weight)
        return int(block_sums(weight != 0, axis).count_nonzero())

    def select(self, plan: Plan, tensors: StepTensors, among: Mask, pools: Pools) -> Thresholds:
        plan.run(score_blocks, tensors, among)
        thresholds = Thresholds.keeping_all(len(among))
        for pool, k in pools.items():
            scores = [tensors.states[position][_SCORES].view(-1).cpu().numpy() for position in pool]
            cut = kth_largest(np.concatenate(scores), k)
            room = cut.room
            for position, own in zip(pool, scores, strict=True):
                thresholds.scores[position], thresholds.ties[position] = cut.threshold, len(own)
                if cut.room < cut.tied:  # The earliest are kept.
                    tied = np.flatnonzero(own == cut.threshold)
                    if room < len(tied):
                        thresholds.ties[position] = tied[room]
                    had_room, room = room > 0, max(0, room - len(tied))
                else:
                    had_room = True
                best = own.max()
                is_kept = best > cut.threshold or (best == cut.threshold and had_room)
                thresholds.is_emptied[position] = cut.threshold > 0 and not is_kept
        return thresholds

    def write(self, plan: Plan, tensors: StepTensors, among: Mask, arguments: Arguments) -> Outputs:
        return plan.run(keep_blocks, tensors, among, arguments)
