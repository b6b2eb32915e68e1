"""What carries one `Sparsity` through a step, whatever its grouping."""

from wolfling.engine.coordinator import Coordinator
from wolfling.engine.entry import Settings
from wolfling.sparsity.config import Sparsity
from wolfling.sparsity.keys import STEP, Group, steps_taken


class Sparsifier(Coordinator):
    """It counts its steps in its parameter groups, where checkpoints find them.

    Attributes:
        groups: The parameter groups that share it.
        settings: The engine's settings for each of them.
        moves: Whether any of them has a rate other than 0. Only such a step counts.
        step: The number of the step that is being taken.
    """

    name = "Sparsity"

    def __init__(self, sparsity: Sparsity) -> None:
        self.sparsity = sparsity

    def begin(self, groups: list[Group], settings: list[Settings]) -> None:
        """Take up the next step's groups. They stay as they are, as the step may be refused."""
        self.groups, self.settings = groups, settings
        self.moves = any(one.moves for one in settings)
        self.step = max(map(steps_taken, groups)) + self.moves

    def count_step(self) -> None:
        for group in self.groups:
            group[STEP] = self.step
