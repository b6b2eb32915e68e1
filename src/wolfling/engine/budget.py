"""One count of weights to keep, shared among tensors, groups and shards."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from wolfling.engine import shards
from wolfling.engine.bucket import Arguments, Mask
from wolfling.engine.entry import Settings, Tensors
from wolfling.engine.plan import Plan
from wolfling.engine.threshold import Search
from wolfling.methods import sparse
from wolfling.ops.barriers import SAMPLE_PERIOD

_TENSOR, _INDEX, _SCORE = range(3)  # The columns of a list of finds.
_SHARD = 2**31  # Each shard of a tensor has this many indices, in the shards' order.

Table = NDArray[np.float64]
Pools = dict[tuple[int, ...], int]
"""How many weights each set of positions keeps between them."""


@dataclass(eq=False)
class Budget:
    """The select and write phases of sparse training.

    Attributes:
        uniform: Whether each tensor is held at the level by itself.
        groups: The groups that share it in this step.
        level: The share of their covered weights that this step leaves at zero.
        step: The number of this step.
    """

    uniform: bool
    groups: list[Settings] = field(default_factory=list)
    level: float = 0.0
    step: int = 0
    _searches: dict[tuple[int, ...], Search] = field(default_factory=dict)

    def members(self, plan: Plan) -> Mask:
        """Mark the tensors that it covers. A frozen one is left as it is."""
        marks, groups = np.zeros(len(plan.params), np.bool_), set(self.groups)
        for position, entry in plan.entries.items():
            if entry.step.spec.method.stages and entry.settings in groups:
                marks[position] = entry.param.requires_grad
        return marks

    def enforce(self, plan: Plan, tensors: Tensors, members: Mask, moves: Mask) -> None:
        """Keep the largest scores, and at least one entry of each tensor."""
        if not (among := members & moves).any():
            return
        pools = self._pools(plan, among, members & ~moves)
        while True:
            thresholds, ties, is_empty = self._select(plan, tensors, among, pools)
            shared, k = max(pools.items(), key=lambda item: len(item[0]))
            emptied = [p for p in shared if is_empty[p]]
            if not emptied:
                break
            rest = tuple(p for p in shared if p not in emptied)
            del pools[shared]
            pools |= {(p,): 1 for p in emptied} | {rest: max(len(rest), k - len(emptied))}
        arguments = {"threshold": thresholds, "ties": ties, "step": self.step}
        sums = plan.run(sparse.keep_largest, tensors, among, arguments)
        plan.run(
            sparse.track, tensors, among, {n: plan.add_over_shards(x) for n, x in sums.items()}
        )

    def _pools(self, plan: Plan, among: Mask, resting: Mask) -> Pools:
        def kept_of(positions: list[int]) -> int:
            total = _total(plan, positions)
            return total - round(self.level * total)

        positions, fixed = np.flatnonzero(among).tolist(), np.flatnonzero(resting).tolist()
        if self.uniform:
            return {(p,): max(1, kept_of([p])) for p in positions}
        # At lr=0 a tensor keeps the weights that it has, and the others share what is left.
        spent = sum(int(shards.gather(plan.params[p]).count_nonzero()) for p in fixed)
        return {tuple(positions): max(len(positions), kept_of(positions + fixed) - spent)}

    def _select(self, plan: Plan, tensors: Tensors, among: Mask, pools: Pools) -> Table:
        """Return each tensor's threshold, where its kept ties end, and whether it is emptied."""
        self._searches = {p: self._searches.get(p) or Search(_total(plan, p)) for p in pools}
        searches = [(np.array(pool), search) for pool, search in self._searches.items()]
        spans = np.zeros(len(among))
        for pool, search in searches:
            spans[pool] = search.span
        capacity = sum(s.span * (s.total // SAMPLE_PERIOD + len(pool)) for pool, s in searches)
        listed = plan.run(
            sparse.sample_scores, tensors, among, {"span": spans, "capacity": capacity}
        )
        samples = _by_pool(_gather(plan, listed["found"])[0], pools)
        for k, (_, search), sample in zip(pools.values(), searches, samples, strict=True):
            search.begin(k, sample[:, _SCORE])

        above, listed_near = _count(plan, tensors, searches)
        finds, own_starts = _gather(plan, listed_near)
        thresholds, ties, is_empty = chosen = np.zeros((3, len(among)))
        for (pool, search), rows in zip(searches, _by_pool(finds, pools), strict=True):
            if not search.is_zero:
                threshold, kept = _largest(rows, search.k - _sum(above, pool))
                search.remember(threshold)
                thresholds[pool], is_empty[pool] = threshold, above[pool] == 0
                is_empty[kept[:, _TENSOR].astype(np.int64)] = False
                tied = kept[kept[:, _SCORE] == threshold][:, :_SCORE].astype(np.int64)
                np.maximum.at(ties, tied[:, _TENSOR], tied[:, _INDEX] + 1)
        ties[:] = np.clip(ties - own_starts, 0, _SHARD - 1)
        return chosen


def _count(
    plan: Plan, tensors: Tensors, pending: list[tuple[NDArray[np.int64], Search]]
) -> tuple[Table, Table]:
    """Read each pool until its range holds its threshold. Count what is above, list what is in."""
    (low, high, above), lists = np.zeros((3, len(plan.params))), []
    while pending:
        among = np.zeros(len(plan.params), np.bool_)
        for pool, search in pending:
            among[pool] = True
            low[pool], high[pool] = search.bounds()
        capacity = sum(search.capacity for _, search in pending)
        arguments: Arguments = {"low": low, "high": high, "capacity": capacity}
        answers = plan.run(sparse.count_scores, tensors, among, arguments)
        over, inside = (plan.add_over_shards(answers[name]) for name in ("above", "inside"))
        missed = [(p, s) for p, s in pending if not s.observe(_sum(over, p), _sum(inside, p))]
        if missed and inside.sum() > capacity:
            continue  # A crowded pool has cut the others' lists short.
        for pool, _ in missed:
            among[pool] = False
        above[among], found = over[among], answers["found"]
        lists.append(found[among[found[:, _TENSOR].astype(np.int64)]] if missed else found)
        pending = missed
    return above, np.concatenate(lists)


def _sum(counts: Table, pool: NDArray[np.int64]) -> int:
    return int(sum(counts[pool].tolist()))


def _total(plan: Plan, positions: Iterable[int]) -> int:
    return sum(plan.params[position].numel() for position in positions)


def _gather(plan: Plan, finds: Table) -> tuple[Table, Table]:
    """Join all shards' finds. Return them, and by position the index at which this shard starts."""
    joined, starts = [], np.zeros(len(plan.params))
    for positions in plan.sharded().values():
        is_here, like = np.isin(finds[:, _TENSOR], positions), plan.params[positions[0]]
        own, finds = (dist.get_rank(), finds[is_here]), finds[~is_here]
        for shard, (rank, rows) in enumerate(shards.from_each_part(own, like)):
            joined.append(rows + np.array([0, shard * _SHARD, 0]))
            starts[positions] += shard * _SHARD * (rank == own[0])
    return np.concatenate([*joined, finds]) if joined else finds, starts


def _by_pool(finds: Table, pools: Pools) -> list[Table]:
    if len(pools) == 1:
        return [finds]
    finds = finds.take(finds[:, _TENSOR].argsort(kind="stable"), axis=0)
    starts = finds[:, _TENSOR].searchsorted(np.arange(max(map(max, pools)) + 2))
    return [np.concatenate([finds[starts[p] : starts[p + 1]] for p in pool]) for pool in pools]


def _largest(finds: Table, k: int) -> tuple[float, Table]:
    """Return the k-th largest score and the k rows. Of tied rows, the earliest are among them."""
    scores = finds[:, _SCORE]
    threshold = float(np.partition(scores, len(scores) - k)[len(scores) - k])
    larger, tied = (
        finds.compress(kept, axis=0) for kept in (scores > threshold, scores == threshold)
    )
    tied = tied[np.lexsort((tied[:, _INDEX], tied[:, _TENSOR]))]
    return threshold, np.concatenate([larger, tied[: k - len(larger)]])
