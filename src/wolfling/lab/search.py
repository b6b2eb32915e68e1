"""The search for a learning rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from wolfling.lab.errors import InputError
from wolfling.ranges import POSITIVE, Range


class Trial(NamedTuple):
    """A setting that was tried, with its validation error by the task's metric, and its loss."""

    options: dict[str, Any]
    error: float
    loss: float


@dataclass(frozen=True)
class Search:
    """Rates on a logarithmic grid, which grows for as long as the best rate is at one of its ends.

    Attributes:
        start: The first rate. Its two neighbours are tried with it.
        factor: The ratio of neighbouring rates.
        limit: The most rates to try.

    Examples:
        >>> from wolfling import lab
        >>> lab.Search(0.01, factor=2).first()
        [0.005, 0.01, 0.02]
    """

    start: float = 1e-3
    factor: float = 10**0.5
    limit: int = 12

    def __post_init__(self) -> None:
        try:
            POSITIVE.check("start", self.start)
            Range(1.2, 100, "[]").check("factor", self.factor)
            Range(3, 100, "[]").check("limit", self.limit)
        except ValueError as error:
            raise InputError(f"Cannot search for a rate: {error}") from error

    def first(self) -> list[float]:
        """Return the rates that are always tried."""
        return [self._rate(position) for position in (-1, 0, 1)]

    def after(self, trials: Sequence[Trial]) -> dict[str, Any] | None:
        """Return the options to try next, or `None` once the best rate has a neighbour each side.

        The best by the loss counts too, since accuracy can be level or noisy far from its peak.
        """
        best = min(trials, key=attrgetter("error", "loss"))
        line = [t for t in trials if {**t.options, "lr": best.options["lr"]} == best.options]
        line.sort(key=lambda trial: trial.options["lr"])
        lowest, *inner, highest = line
        below = sum(trial.options["lr"] < self._rate(0) for trial in line)

        def leads(end: Trial) -> bool:
            least = min(trial.loss for trial in line)
            by_loss = end.loss == least < min(trial.loss for trial in inner)
            return by_loss or end.error == best.error < min(trial.error for trial in inner)

        if len(line) >= self.limit:
            return None
        if leads(highest):
            return {**best.options, "lr": self._rate(len(line) - below)}
        if leads(lowest) or math.isinf(best.loss):  # If all diverged, go down.
            return {**best.options, "lr": self._rate(-below - 1)}
        return None

    def _rate(self, position: int) -> float:
        return float(f"{self.start * self.factor**position:.2g}")
