"""Runs the search of `engine/topk.py` on scores that lie in many tensors and shards.

All pools share each pass. A pass lists some scores, as rows of tensor, index and score.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from wolfling.engine import shards
from wolfling.engine.bucket import Arguments, Mask
from wolfling.engine.entry import StepTensors
from wolfling.engine.plan import Plan
from wolfling.engine.topk import Search, kth_largest
from wolfling.methods.base import Phase
from wolfling.ops.barriers import SAMPLE_PERIOD
from wolfling.sparsity.groupings.base import Pools, Thresholds

_TENSOR, _INDEX, _SCORE = range(3)
_SHARD = 2**31  # Each shard of a tensor has this many indices, in the shards' order.

Rows: TypeAlias = NDArray[np.float64]
ByPosition: TypeAlias = NDArray[np.float64]


class _Pool(NamedTuple):
    positions: NDArray[np.int64]
    search: Search

    def total(self, counts: ByPosition) -> int:
        return int(sum(counts[self.positions].tolist()))


class ThresholdSearch:
    """Finds each pool's threshold, and learns from it where to look in the next step.

    Args:
        sample: The phase that lists a sample of the scores.
        count: The phase that counts them against a range, and lists those inside it.
    """

    def __init__(self, sample: Phase, count: Phase) -> None:
        self._sample, self._count = sample, count
        self._pools: dict[tuple[int, ...], _Pool] = {}

    def run(self, plan: Plan, tensors: StepTensors, among: Mask, kept: Pools) -> Thresholds:
        self._pools = {key: self._pools.get(key) or _new_pool(plan, key) for key in kept}
        pools = list(self._pools.values())
        samples = _by_pool(self._take_sample(plan, tensors, among, pools), pools)
        for pool, k, sample in zip(pools, kept.values(), samples, strict=True):
            pool.search.begin(k, sample[:, _SCORE])

        above, listed = self._narrow_down(plan, tensors, pools)
        listed, own_starts = _from_all_shards(plan, listed)
        thresholds = Thresholds.keeping_all(len(among))
        for pool, rows in zip(pools, _by_pool(listed, pools), strict=True):
            if not pool.search.is_zero:
                _settle(pool, rows, above, thresholds)
        thresholds.ties[:] = (thresholds.ties - own_starts).clip(0, _SHARD - 1)
        return thresholds

    def _take_sample(
        self, plan: Plan, tensors: StepTensors, among: Mask, pools: list[_Pool]
    ) -> Rows:
        spans, capacity = np.zeros(len(among)), 0
        for positions, search in pools:
            spans[positions] = search.span
            capacity += search.span * (search.total // SAMPLE_PERIOD + len(positions))
        outputs = plan.run(self._sample, tensors, among, {"span": spans, "capacity": capacity})
        return _from_all_shards(plan, outputs["found"])[0]

    def _narrow_down(
        self, plan: Plan, tensors: StepTensors, pending: list[_Pool]
    ) -> tuple[ByPosition, Rows]:
        """Make passes until each pool's range holds its threshold.

        Returns:
            How many scores each tensor has above its range, and this shard's scores inside it.
        """
        low, high, final_above = np.zeros((3, len(plan.params)))
        lists = []
        while pending:
            among = np.zeros(len(plan.params), np.bool_)
            for positions, search in pending:
                among[positions] = True
                low[positions], high[positions] = search.bounds()
            capacity = sum(pool.search.capacity for pool in pending)
            arguments: Arguments = {"low": low, "high": high, "capacity": capacity}
            outputs = plan.run(self._count, tensors, among, arguments)
            above = plan.add_over_shards(outputs["above"])
            inside = plan.add_over_shards(outputs["inside"])
            missed = [p for p in pending if not p.search.observe(p.total(above), p.total(inside))]
            if missed and inside.sum() > capacity:
                continue  # A crowded pool has cut the others' lists short.
            rows = outputs["found"]
            if missed:
                among[np.concatenate([pool.positions for pool in missed])] = False
                rows = rows[among[rows[:, _TENSOR].astype(np.int64)]]
            final_above[among] = above[among]
            lists.append(rows)
            pending = missed
        return final_above, np.concatenate(lists)


def _new_pool(plan: Plan, positions: tuple[int, ...]) -> _Pool:
    return _Pool(np.array(positions), Search(sum(plan.params[p].numel() for p in positions)))


def _settle(pool: _Pool, rows: Rows, above: ByPosition, thresholds: Thresholds) -> None:
    """Find a pool's threshold among its listed scores. Of those that tie, the earliest are kept."""
    scores = rows[:, _SCORE]
    cut = kth_largest(scores, pool.search.k - pool.total(above))
    pool.search.remember(cut.threshold)
    thresholds.scores[pool.positions] = cut.threshold

    tied = rows[scores == cut.threshold, :_SCORE].astype(np.int64)
    kept_ties = tied[np.lexsort((tied[:, _INDEX], tied[:, _TENSOR]))[: cut.room]]
    np.maximum.at(thresholds.ties, kept_ties[:, _TENSOR], kept_ties[:, _INDEX] + 1)

    if (in_doubt := above[pool.positions] == 0).any():
        thresholds.is_emptied[pool.positions] = in_doubt
        thresholds.is_emptied[rows[scores > cut.threshold, _TENSOR].astype(np.int64)] = False
        thresholds.is_emptied[kept_ties[:, _TENSOR]] = False


def _from_all_shards(plan: Plan, rows: Rows) -> tuple[Rows, ByPosition]:
    """Join all shards' rows. Return them, and the index at which this shard starts each tensor."""
    joined, starts = [], np.zeros(len(plan.params))
    for positions in plan.sharded().values():
        is_here = np.isin(rows[:, _TENSOR], positions)
        own_rank = dist.get_rank()
        parts = shards.from_each_part((own_rank, rows[is_here]), plan.params[positions[0]])
        for shard, (rank, part) in enumerate(parts):
            joined.append(part + np.array([0, shard * _SHARD, 0]))
            if rank == own_rank:
                starts[positions] = shard * _SHARD
        rows = rows[~is_here]
    return np.concatenate([*joined, rows]) if joined else rows, starts


def _by_pool(rows: Rows, pools: list[_Pool]) -> list[Rows]:
    if len(pools) == 1:
        return [rows]
    rows = rows.take(rows[:, _TENSOR].argsort(kind="stable"), axis=0)
    last = max(pool.positions[-1] for pool in pools)
    starts = rows[:, _TENSOR].searchsorted(np.arange(last + 2))
    return [
        np.concatenate([rows[starts[p] : starts[p + 1]] for p in pool.positions]) for pool in pools
    ]
