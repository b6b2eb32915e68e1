"""Online games whose results are kept, so that a stopped study continues."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import wolfling as wf
from wolfling.lab import online, schedules
from wolfling.lab.contenders import Contender
from wolfling.lab.store import Store

PARTS = 20


@dataclass(frozen=True)
class Problem:
    """A stream with the constants of the theory: its set's diameter D, its gradients' norm G."""

    name: str
    stream: online.Stream
    diameter: float
    gradient: float

    def eta(self, rounds: int) -> float:
        """The step that gives Frank-Wolfe methods a regret of O(T^¾)."""
        return self.diameter / (2 * self.gradient * rounds**0.75)

    def play(self, player: Contender, rounds: int, seed: int, store: Store) -> dict[str, Any]:
        """Return a game's regret and gap, and the mean of x in each of its `PARTS`."""

        def compute() -> dict[str, Any]:
            optimizer = partial(
                player.optimizer, constraint=self.stream.constraint, **player.options
            )
            schedule = player.schedule or schedules.constant
            game = online.play(self.stream, optimizer, rounds, seed=seed, schedule=schedule)
            means = [part.mean().item() for part in game.points.tensor_split(PARTS)]
            return {"regret": game.regret, "gap": game.gap, "means": means}

        settings = {"game": [self.name, player.name, player.options, rounds, seed]}
        return store.remember(settings, compute, dict)


def frank_wolfe(name: str, eta: float, **options: Any) -> Contender:
    """Return FWAdaBound with this η, and its default `lr` and bounds."""
    return Contender(name, wf.FWAdaBound, {"lr": 1e-3, "gain": eta / 1e-3, **options})
