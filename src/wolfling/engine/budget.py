"""One count of weights to keep, shared among tensors, groups and shards."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from wolfling.engine import shards
from wolfling.engine.bucket import Mask
from wolfling.engine.entry import Settings, Tensors
from wolfling.engine.plan import Plan
from wolfling.engine.threshold import Search
from wolfling.methods import sparse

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
            thresholds, ties, kept = self._select(plan, tensors, among, pools)
            shared, k = max(pools.items(), key=lambda item: len(item[0]))
            emptied = [p for p in shared if not kept[p] and thresholds[p]]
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
            total = sum(plan.params[p].numel() for p in positions)
            return total - round(self.level * total)

        positions, fixed = np.flatnonzero(among).tolist(), np.flatnonzero(resting).tolist()
        if self.uniform:
            return {(p,): max(1, kept_of([p])) for p in positions}
        # At lr=0 a tensor keeps the weights that it has, and the others share what is left.
        spent = sum(int(shards.gather(plan.params[p]).count_nonzero()) for p in fixed)
        return {tuple(positions): max(len(positions), kept_of(positions + fixed) - spent)}

    def _select(
        self, plan: Plan, tensors: Tensors, among: Mask, pools: Pools
    ) -> NDArray[np.float64]:
        """Return each tensor's threshold, the index before which it keeps ties, and its count."""
        self._searches = {pool: self._searches.get(pool) or Search() for pool in pools}
        searches = [(list(pool), search) for pool, search in self._searches.items()]
        for pool, search in searches:
            search.begin(pools[tuple(pool)], sum(plan.params[p].numel() for p in pool))
        bounds = np.zeros((2, len(among)))
        while True:
            for pool, search in searches:
                bounds[0, pool], bounds[1, pool] = search.bounds()
            capacity = sum(search.capacity for _, search in searches)
            arguments = {"low": bounds[0], "high": bounds[1], "capacity": capacity}
            answers = plan.run(sparse.count_scores, tensors, among, arguments)
            above, inside = (plan.add_over_shards(answers[name]) for name in ("above", "inside"))
            found = [s.observe(int(above[p].sum()), int(inside[p].sum())) for p, s in searches]
            if all(found) and inside.sum() <= capacity:
                break

        finds, chosen = _gather(plan, answers["found"]), np.zeros((3, len(among)))
        chosen[2] = above
        for pool, search in searches:
            if not search.is_zero:
                own = finds if len(searches) == 1 else finds[np.isin(finds[:, 0], pool)]
                threshold, kept = _largest(own, search.k - int(above[pool].sum()))
                search.remember(threshold)
                chosen[0, pool] = threshold
                local_ties = kept[(kept[:, 2] == threshold) & (kept[:, 4] == 1)].astype(np.int64)
                np.maximum.at(chosen[1], local_ties[:, 0], local_ties[:, 1] + 1)
                chosen[2] += np.bincount(kept[:, 0].astype(np.int64), minlength=len(among))
        return chosen


def _gather(plan: Plan, finds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Join all shards' finds, adding to each row its shard's number and whether it is local."""

    def labelled(rows: NDArray[np.float64], shard: int, is_local: bool) -> NDArray[np.float64]:
        return np.concatenate([rows, np.broadcast_to([shard, is_local], (len(rows), 2))], axis=1)

    joined = []
    for positions in plan.sharded().values():
        is_here, like = np.isin(finds[:, 0], positions), plan.params[positions[0]]
        own, finds = (like.device_mesh.get_rank(), finds[is_here]), finds[~is_here]  # type: ignore[attr-defined]
        for shard, (rank, rows) in enumerate(shards.from_each_part(own, like)):
            joined.append(labelled(rows, shard, rank == own[0]))
    return np.concatenate([*joined, labelled(finds, 0, True)])


def _largest(finds: NDArray[np.float64], k: int) -> tuple[float, NDArray[np.float64]]:
    """Return the k-th largest score and the k rows. Of tied rows, the earliest are among them."""
    scores = finds[:, 2]
    threshold = float(np.partition(scores, len(scores) - k)[len(scores) - k])
    larger, tied = finds[scores > threshold], finds[scores == threshold]
    tied = tied[np.lexsort((tied[:, 1], tied[:, 3], tied[:, 0]))]
    return threshold, np.concatenate([larger, tied[: k - len(larger)]])
