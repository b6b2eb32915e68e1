"""One count of groups to keep, shared among tensors, parameter groups and shards."""

import numpy as np

from wolfling.engine import shards
from wolfling.engine.bucket import Mask
from wolfling.engine.entry import StepTensors
from wolfling.engine.plan import Plan
from wolfling.sparsity.config import Sparsity
from wolfling.sparsity.groupings.base import Grouping, Pools, Thresholds
from wolfling.sparsity.schedule import level_at
from wolfling.sparsity.sparsifier import Sparsifier
from wolfling.sparsity.straight_through import could_have_written, track


class Budget(Sparsifier):
    """After each update, keeps the groups that score highest, and at least one of each tensor."""

    def __init__(self, sparsity: Sparsity, grouping: Grouping) -> None:
        super().__init__(sparsity)
        self.grouping = grouping

    def members(self, plan: Plan) -> Mask:
        """Mark the tensors that it covers. A frozen one is left as it is."""
        members, own = np.zeros(len(plan.params), np.bool_), set(self.settings)
        for position, entry in plan.entries.items():
            if entry.settings in own and entry.step.spec.method.later_phases:
                members[position] = entry.param.requires_grad
        return members

    def finds_other_weights(self, plan: Plan, tensors: StepTensors) -> bool:
        for position in self.members(plan).nonzero()[0].tolist():
            if position not in plan.unfitted:
                weight, state = shards.gather(plan.params[position]), tensors.states[position]
                if not could_have_written(weight, shards.gather(state["owed"]), state["density"]):
                    return True
        return False

    def after_update(self, plan: Plan, tensors: StepTensors, members: Mask, moves: Mask) -> None:
        if (among := members & moves).any():
            pools = self._pools(tensors, among, unmoving=members & ~moves)
            thresholds = self._select(plan, tensors, among, pools)
            arguments = {"threshold": thresholds.scores, "ties": thresholds.ties}
            sums = self.grouping.write(plan, tensors, among, {**arguments, "step": self.step})
            plan.run(track, tensors, among, sums)
        self.count_step()

    def _pools(self, tensors: StepTensors, among: Mask, unmoving: Mask) -> Pools:
        level = level_at(self.sparsity.level, self.step, self.sparsity.total_steps)

        def kept_of(positions: list[int]) -> int:
            total = sum(self.grouping.count(tensors, position) for position in positions)
            return total - round(level * total)

        positions = among.nonzero()[0].tolist()
        if self.sparsity.uniform:
            return {(position,): max(1, kept_of([position])) for position in positions}
        # At lr=0 a tensor keeps the groups that it has, and the others share what is left.
        unmoved = unmoving.nonzero()[0].tolist()
        spent = sum(self.grouping.count_nonzero(tensors, position) for position in unmoved)
        return {tuple(positions): max(len(positions), kept_of(positions + unmoved) - spent)}

    def _select(self, plan: Plan, tensors: StepTensors, among: Mask, pools: Pools) -> Thresholds:
        """A tensor that would keep nothing gets a pool of its own, and the others choose again."""
        while True:
            thresholds = self.grouping.select(plan, tensors, among, pools)
            shared = max(pools, key=len)
            emptied = [position for position in shared if thresholds.is_emptied[position]]
            if not emptied:
                return thresholds
            others = tuple(position for position in shared if position not in emptied)
            left = pools.pop(shared) - len(emptied)
            pools |= {(position,): 1 for position in emptied}
            pools[others] = max(len(others), left)
