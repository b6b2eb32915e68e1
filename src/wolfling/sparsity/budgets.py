"""Carries each `Sparsity` of an optimizer through a step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from wolfling.engine.budget import Budget
from wolfling.engine.entry import Settings
from wolfling.methods.sparse import level_at
from wolfling.model.channels import Channels
from wolfling.optim.options import Group
from wolfling.sparsity.channel_removal import Removal
from wolfling.sparsity.config import STEP, from_text, steps_taken


class Budgets:
    """An optimizer's budgets. Each counts its steps in its groups, where checkpoints find them."""

    def __init__(self) -> None:
        self._budgets: Mapping[str, Budget] = {}
        self._removals: Mapping[str, Removal] = {}

    def begin(
        self, groups: list[Group], settings: list[Settings], state: Mapping[Tensor, Any]
    ) -> list[Budget]:
        """Return the budgets of the next step, each at that step's level, and choose channels."""
        sharing: dict[str, list[tuple[Group, Settings]]] = {}
        for pair in zip(groups, settings, strict=True):
            if pair[1].has_budget:
                sharing.setdefault(pair[0]["sparsity"], []).append(pair)
        budgets, removals = {}, {}
        for text, pairs in sharing.items():
            given, moves = from_text(text), any(own.moves for _, own in pairs)
            step = max(steps_taken(group) for group, _ in pairs) + moves
            if isinstance(given.by, Channels):
                removal = self._removals.get(text) or Removal(
                    given.by, given.level, given.total_steps
                )
                removal.step, removal.moves, removals[text] = step, moves, removal
                removal.choose(pairs[0][0], groups, settings, state)
            else:
                budgets[text] = budget = self._budgets.get(text) or Budget(given.uniform)
                budget.groups, budget.step = [own for _, own in pairs], step
                budget.level = level_at(given.level, step, given.total_steps)
        self._budgets, self._removals = budgets, removals
        return list(budgets.values())

    def finish(self, groups: list[Group]) -> None:
        """Count the step that `begin` prepared, and zero the channels that have gone."""
        for text, removal in self._removals.items():
            removal.finish([group for group in groups if group["sparsity"] == text], groups)
        for group in groups:
            if own := self._budgets.get(group["sparsity"]) or self._removals.get(group["sparsity"]):
                group[STEP] = own.step
