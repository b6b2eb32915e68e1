"""Gives the engine a coordinator for each `Sparsity` of an optimizer."""

from wolfling.engine.entry import Settings
from wolfling.model.channels import Channels
from wolfling.sparsity import records
from wolfling.sparsity.budget import Budget
from wolfling.sparsity.groupings.block import Blocks
from wolfling.sparsity.groupings.channel import ChannelRemoval
from wolfling.sparsity.groupings.weight import Weights
from wolfling.sparsity.keys import Group
from wolfling.sparsity.sparsifier import Sparsifier


class Coordinators:
    """Parameter groups that hold the same text share one."""

    def __init__(self) -> None:
        self._by_text: dict[str, Sparsifier] = {}

    def for_step(self, groups: list[Group], settings: list[Settings]) -> list[Sparsifier]:
        sharing: dict[str, list[int]] = {}
        for index, group in enumerate(groups):
            if records.has_level(group):
                sharing.setdefault(group["sparsity"], []).append(index)
        self._by_text = {text: self._by_text.get(text) or _create(text) for text in sharing}
        for text, indices in sharing.items():
            self._by_text[text].begin([groups[i] for i in indices], [settings[i] for i in indices])
        return list(self._by_text.values())


def _create(text: str) -> Sparsifier:
    sparsity = records.from_text(text)
    if isinstance(sparsity.by, Channels):
        return ChannelRemoval(sparsity, sparsity.by)
    return Budget(sparsity, Blocks() if sparsity.by == "block" else Weights())
