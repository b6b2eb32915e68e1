"""How soon each optimizer reaches the baseline's final score.

A curve from a long run understates what a short run can do, because its rate has not yet fallen.
So every figure here is from finished runs, whose schedule was shortened to fit. The baseline gets
shortened runs too, since it may not need all its steps.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from wolfling.lab.contenders import Contender
from wolfling.lab.experiment import Experiment, Outcome
from wolfling.lab.runs import Run, mean_error

SHARES = (0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
"""The lengths to try, as shares of the complete run. Bisection needs four of them."""


@dataclass(frozen=True)
class Lengths:
    """One contender's runs at its chosen setting.

    Attributes:
        runs: The run from each seed, for each number of steps that was tried.
        enough: The fewest of those steps whose mean score reaches the target, if any do.
    """

    runs: dict[int, list[Run]]
    enough: int | None

    @property
    def seconds(self) -> list[float]:
        """The training time of each seed's run of `enough` steps."""
        return [run.seconds for run in self.runs[self.enough]] if self.enough else []


@dataclass(frozen=True)
class TimeToScore:
    """The baseline's mean final validation score, and what each contender needs to reach it."""

    baseline: str
    target: float
    lengths: dict[str, Lengths]

    def speedup(self, name: str) -> float | None:
        """Return the baseline's time over a contender's, if that one reaches the target."""
        own = self.lengths[name].seconds
        return fmean(self.lengths[self.baseline].seconds) / fmean(own) if own else None


def time_to_score(
    experiment: Experiment,
    contenders: Sequence[Contender],
    outcomes: Sequence[Outcome],
    baseline: str,
) -> TimeToScore | None:
    """Shorten each tuned contender's runs. There is no result if the baseline diverged."""
    metric = experiment.task.metric
    [target] = (mean_error(o.runs, metric) for o in outcomes if o.name == baseline)
    if math.isinf(target):
        return None
    lengths = {
        outcome.name: _shorten(experiment, contender.at(**outcome.options), outcome.runs, target)
        for contender, outcome in zip(contenders, outcomes, strict=True)
    }
    return TimeToScore(baseline, -target if metric == "accuracy" else target, lengths)


def _shorten(
    experiment: Experiment, contender: Contender, complete: list[Run], target: float
) -> Lengths:
    total = experiment.task.total_steps
    runs = {total: complete}

    def reaches(steps: int) -> bool:
        if steps not in runs:
            runs[steps] = experiment.repeat(contender, steps=steps)
        found = mean_error(runs[steps], experiment.task.metric)
        return found <= target or math.isclose(found, target)

    if not reaches(total):
        return Lengths(runs, None)
    shorter = sorted({math.ceil(share * total) for share in SHARES} - {total})
    enough = [*shorter, total][bisect_left(shorter, True, key=reaches)]
    return Lengths(dict(sorted(runs.items())), enough)
