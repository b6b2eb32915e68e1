"""Blocks of four weights. Their scores are stored, as each needs several weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wolfling import ops
from wolfling.engine import shards
from wolfling.engine.bucket import Arguments, Mask, Outputs
from wolfling.engine.entry import StepTensors
from wolfling.engine.plan import Plan
from wolfling.engine.topk import Cut, partition
from wolfling.methods.base import Phase
from wolfling.methods.spec import StepSpec
from wolfling.ops import Value
from wolfling.rules.base import Options, Slot, State
from wolfling.sparsity.blocks import block_sums, shape_of_blocks, spread_blocks
from wolfling.sparsity.groupings.base import Grouping, Pools, Thresholds
from wolfling.sparsity.straight_through import StraightThrough, score, track, write_kept

_SCORES = "block_scores"


def score_blocks(spec: StepSpec, s: State, o: Options) -> dict[str, Value]:
    """Store the norm of each block's scores. The output only keeps that call in the trace."""
    scores = score(spec, s, s["weight"] + s["owed"])
    return {"squares": ops.dot(ops.call_torch(_store_norms, scores * scores, s[_SCORES]), 1)}


def keep_blocks(spec: StepSpec, s: State, o: Options) -> dict[str, Value]:
    """Keep the blocks whose score reaches the threshold."""
    z, scores = s["weight"] + s["owed"], ops.call_torch(_spread, s[_SCORES], s["weight"])
    return write_kept(spec, s, o, z, scores, is_removed=scores < s.argument("threshold"))


def _store_norms(squares: Tensor, blocks: Tensor) -> Tensor:
    torch.sqrt(block_sums(squares, _axis_of(blocks, squares)), out=blocks)
    return squares


def _spread(blocks: Tensor, weight: Tensor) -> Tensor:
    return spread_blocks(blocks, weight, _axis_of(blocks, weight))


def _axis_of(blocks: Tensor, weight: Tensor) -> int:
    """Tell the input axis from the shapes. If they are equal, each weight is a block."""
    differs = [one != other for one, other in zip(blocks.shape, weight.shape, strict=True)]
    return differs.index(True) if any(differs) else weight.shape.index(1)


@dataclass(frozen=True)
class SparseBlocks(StraightThrough):
    """The method of `Sparsity(by="block")`, for tensors whose blocks run along `axis`."""

    axis: int = 1

    @property
    def slots(self) -> dict[str, Slot]:
        return super().slots | {_SCORES: Slot(self._shape_of_scores)}

    @property
    def later_phases(self) -> tuple[Phase, ...]:
        return score_blocks, keep_blocks, track

    def _shape_of_scores(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape_of_blocks(shape, self.axis)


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
            scores = [tensors.states[position][_SCORES] for position in pool]
            cut = partition(torch.cat([own.flatten().cpu() for own in scores]).numpy(), k)
            if cut.room < cut.tied:
                _zero_later_ties(scores, cut)
            thresholds.scores[list(pool)] = cut.threshold
            thresholds.is_emptied[list(pool)] = [bool(own.max() < cut.threshold) for own in scores]
        return thresholds

    def write(self, plan: Plan, tensors: StepTensors, among: Mask, arguments: Arguments) -> Outputs:
        return plan.run(keep_blocks, tensors, among, arguments)


def _zero_later_ties(scores: list[Tensor], cut: Cut) -> None:
    """Leave the threshold's score to the earliest blocks that have it."""
    room = cut.room
    for own in scores:
        tied = (own == cut.threshold).nonzero()
        own[tuple(tied[room:].T)] = 0
        room = max(0, room - len(tied))
