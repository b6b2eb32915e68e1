"""Tune each way of training, train from several seeds, and compress to every level."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from wolfling.lab.compression.contenders import ADAM, USUAL_RATE, built_in, by_default
from wolfling.lab.compression.measurement import LEVELS, By, Measurement, compressed, measure
from wolfling.lab.contenders import Contender, parameters
from wolfling.lab.errors import InputError
from wolfling.lab.experiment import Experiment
from wolfling.lab.runs import Run
from wolfling.lab.scores import Scores, evaluate
from wolfling.lab.search import Search
from wolfling.lab.store import Settings
from wolfling.lab.task import Task
from wolfling.ranges import POSITIVE, Range, check_choice

MAX_VALUES = 100
DENSE = "dense Adam"
_SHARE = Range(0, 1, "()")


@dataclass(frozen=True)
class Point:
    """One method at one level.

    Attributes:
        lr: The rate that validated best.
        seeds: The compressed model from each seed, or `None` where training diverged.
    """

    method: str
    level: float
    lr: float
    seeds: list[Measurement | None]


@dataclass(frozen=True)
class Compression:
    """The points of every method, after dense Adam's, with every setting behind them."""

    task: Task
    by: By
    settings: Settings
    points: list[Point]
    reuse: str = field(default="", compare=False)


def compress(
    task: Task,
    by: By = "weight",
    *,
    levels: Sequence[float] | None = None,
    methods: Sequence[str | Contender] | None = None,
    rates: Sequence[float] | None = None,
    aim: float | None = None,
    per_level: bool = False,
    seeds: int = 3,
    out: Path | str = "results",
    device: str = "cpu",
) -> Compression:
    """Train the task by each method and compress it. Runs that `out` holds are not repeated.

    Args:
        task: The model, data and recipe.
        by: What to remove: `"weight"`, `"filter"` or `"rank"`.
        levels: The shares to remove. By rank, they are shares of all the parameters.
        methods: Names of built-in methods, or your own contenders. By default, every built-in one.
        rates: Multiples of each method's default rate, to try from seed 0. Without them, each
            method searches for its rate at the deepest level, starting from dense Adam's best.
        aim: The level that a method trains for when one run serves all. By default, the deepest.
        per_level: Give such a method one run for each level instead.
        seeds: How many runs each method gets, from seeds 0, 1, ...
        out: The folder for results and checkpoints.
        device: Where to train.
    """
    experiment = Experiment(task, seeds=seeds, out=out, device=device)
    try:
        check_choice("by", by, tuple(LEVELS))
        levels = _values("level", LEVELS[by] if levels is None else levels, _SHARE)
        rates = None if rates is None else _values("rate", rates, POSITIVE)
        if per_level and aim is not None:
            raise ValueError("give aim or per_level, not both")
        aim = levels[-1] if aim is None else _SHARE.check("aim", aim)
        contenders = _contenders(by, methods)
        deepest = compressed(experiment.dry_run.model, task, by, max(aim, *levels))
        evaluate(deepest, task, [next(iter(task.test))])
    except (ValueError, AttributeError) as error:
        raise InputError(f"Cannot compress {task.name}: {error}") from error
    offered = {"by": by, "example": experiment.dry_run.example}
    plans = [_plan(one, offered, levels, None if per_level else aim) for one in contenders]
    dense = _Series(replace(ADAM, name=DENSE), scored=(0, *levels), shown=(0,))
    with experiment:
        every = [dense, *(series for plan in plans for series in plan)]
        experiment.plan(_with_rates(series.contender, rates or [1]) for series in every)
        points = _run_method(experiment, by, [dense], rates, 1)
        scale = points[0].lr / USUAL_RATE
        for plan in plans:
            points += _run_method(experiment, by, plan, rates, scale)
    settings = {**experiment.settings, "by": by, "levels": levels, "rates": rates}
    return Compression(task, by, settings, points, experiment.store.reuse)


@dataclass(frozen=True)
class _Series:
    """Runs that train for the same thing.

    Attributes:
        scored: The levels that each run is compressed to.
        shown: Those of them on which the rate is chosen, and which are reported.
    """

    contender: Contender
    scored: tuple[float, ...]
    shown: tuple[float, ...]

    def measurement(self, run: Run, level: float) -> Measurement | None:
        return run.measured and Measurement(**run.measured[self.scored.index(level)])

    def validation(self, run: Run) -> Scores | None:
        found = [m.validation for level in self.shown if (m := self.measurement(run, level))]
        return {name: fmean(s[name] for s in found) for name in found[0]} if found else None


def _values(name: str, values: Sequence[float], allowed: Range) -> tuple[float, ...]:
    if not 1 <= len(values) <= MAX_VALUES:
        raise ValueError(f"give 1 to {MAX_VALUES} {name}s, not {len(values):,}")
    return tuple(sorted({allowed.check(f"each {name}", value) for value in values}))


def _contenders(by: By, wanted: Sequence[str | Contender] | None) -> list[Contender]:
    known = built_in(by)
    contenders = [
        item if isinstance(item, Contender) else known[check_choice("method", item, tuple(known))]
        for item in (by_default(by) if wanted is None else wanted)
    ]
    names = [contender.name for contender in contenders]
    if not names or len({DENSE, *names}) <= len(names):
        raise ValueError(f"give one or more methods, each of them once, not {names}")
    return [c if "lr" in c.options else c.at(lr=USUAL_RATE) for c in contenders]


def _plan(
    contender: Contender, offered: Settings, levels: tuple[float, ...], aim: float | None
) -> list[_Series]:
    """List a contender's series, the deepest first. Without an `aim`, each level has its own."""
    named = parameters(contender.optimizer)
    contender = contender.at(**{name: offered[name] for name in offered if name in named})
    if "aim" in named and aim is not None:
        return [_Series(contender.at(aim=aim), levels, levels)]
    for key in named.keys() & {"level", "aim"}:
        return [_Series(contender.at(**{key: one}), (one,), (one,)) for one in reversed(levels)]
    return [_Series(contender, (0, *levels), levels)]  # Plain Adam's runs are dense Adam's.


def _with_rates(contender: Contender, rates: Sequence[float] | None, scale: float = 1) -> Contender:
    """Turn a default rate into several to try, or into a search. A list or a search stays."""
    default = contender.options["lr"]
    if isinstance(default, list | Search):
        return contender
    return contender.at(lr=[rate * default for rate in rates] if rates else Search(scale * default))


def _run_method(
    experiment: Experiment, by: By, plan: list[_Series], rates: Sequence[float] | None, scale: float
) -> list[Point]:
    """Run one method at every level. A search runs once, and its rate serves the other levels."""
    points: list[Point] = []
    for series in plan:
        contender = _with_rates(series.contender, rates, scale)
        if points and contender.search:
            contender = contender.at(lr=[points[0].lr])
        outcome = experiment.tune(
            contender,
            measure=partial(measure, task=experiment.task, by=by, levels=series.scored),
            validation=series.validation,
        )
        for level in series.shown:
            seeds = [series.measurement(run, level) for run in outcome.runs]
            points.append(Point(contender.name, level, outcome.options["lr"], seeds))
    return sorted(points, key=lambda point: point.level)
