"""Run a study: search each method's rate, train from several seeds, and cut at every level."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wolfling.lab.comparison import MAX_SEEDS
from wolfling.lab.compression.cuts import LEVELS, By, Measurement, cut
from wolfling.lab.compression.methods import ADAM, Method, built_in
from wolfling.lab.compression.runner import Runner, Series
from wolfling.lab.errors import InputError
from wolfling.lab.runs import Rehearsal
from wolfling.lab.store import Settings, Store
from wolfling.lab.task import Task
from wolfling.lab.terminal import progress_bar
from wolfling.lab.training import evaluate
from wolfling.ranges import POSITIVE, Range, check_choice

MAX_VALUES = 100
DENSE = "dense Adam"
_SHARE = Range(0, 1, "()")


@dataclass(frozen=True)
class Point:
    """One method at one level.

    Attributes:
        lr: The rate that validated best.
        seeds: The cut model from each seed, or `None` where training diverged.
    """

    method: str
    level: float
    lr: float
    seeds: list[Measurement | None]


@dataclass(frozen=True)
class Study:
    """The points of every method, after dense Adam's, with every setting behind them."""

    task: Task
    by: By
    settings: Settings
    points: list[Point]


def compress(
    task: Task,
    by: By = "weight",
    *,
    levels: Sequence[float] | None = None,
    methods: Sequence[str | Method] | None = None,
    rates: Sequence[float] = (1,),
    aim: float | None = None,
    per_level: bool = False,
    seeds: int = 3,
    out: Path | str = "results",
    device: str = "cpu",
) -> Study:
    """Train the task by each method and cut it down. Runs that `out` holds are not repeated.

    Args:
        task: The model, data and recipe.
        by: What to remove: `"weight"`, `"filter"` or `"rank"`.
        levels: The shares to remove. By rank, they are shares of all the parameters.
        methods: Names of built-in methods, or your own. By default, every built-in one.
        rates: Multiples of each method's default rate. All are tried from seed 0, and the one
            whose cut models validate best goes on to the other seeds.
        aim: The level that a method trains for when one run serves all. By default, the deepest.
        per_level: Give every method that trains for a cut one run for each level, as gradual
            pruning has.
        seeds: How many runs each method gets, from seeds 0, 1, ...
        out: The folder for results and checkpoints.
        device: Where to train.
    """
    rehearsal = Rehearsal(task, device)
    try:
        check_choice("by", by, tuple(LEVELS))
        levels = _values("level", LEVELS[by] if levels is None else levels, _SHARE)
        rates = _values("rate", rates, POSITIVE)
        Range(1, MAX_SEEDS, "[]").check("seeds", seeds)
        if per_level and aim is not None:
            raise ValueError("give aim or per_level, not both")
        aim = levels[-1] if aim is None else _SHARE.check("aim", aim)
        series = _plan(_methods(by, methods), levels, None if per_level else aim)
        deepest = cut(rehearsal.model, task, by, max(aim, *levels))
        evaluate(deepest, task, [next(iter(task.test))])
    except (ValueError, AttributeError) as error:
        raise InputError(f"Cannot compress {task.name}: {error}") from error
    store, steps = Store(Path(out)), task.epochs * len(task.train)
    with progress_bar(len(series) * (len(rates) + seeds - 1) * steps) as show:
        runner = Runner(task, by, device, rehearsal, store, show)
        options = [runner.describe(s, rate * s.method.lr) for s in series for rate in rates]
        points = [point for s in series for point in _points(runner, s, rates, seeds)]
    settings = {"task": task.name, **rehearsal.fingerprint, "by": by, "seeds": seeds}
    return Study(task, by, {**settings, "rates": rates, "runs": options}, points)


def _values(name: str, values: Sequence[float], allowed: Range) -> tuple[float, ...]:
    if not 1 <= len(values) <= MAX_VALUES:
        raise ValueError(f"give 1 to {MAX_VALUES} {name}s, not {len(values):,}")
    return tuple(sorted({allowed.check(f"each {name}", value) for value in values}))


def _methods(by: By, wanted: Sequence[str | Method] | None) -> list[Method]:
    known = built_in(by)
    methods = [
        item if isinstance(item, Method) else known[check_choice("method", item, tuple(known))]
        for item in (known if wanted is None else wanted)
    ]
    names = [method.name for method in methods]
    if not names or len({DENSE, *names}) <= len(names):
        raise ValueError(f"give one or more methods, each of them once, not {names}")
    return methods


def _plan(methods: list[Method], levels: tuple[float, ...], aim: float | None) -> list[Series]:
    """List the series. Without an `aim`, each level has its own. Plain Adam aims at nothing."""
    series = [Series(DENSE, ADAM, 0, (0, *levels), (0,))]
    for method in methods:
        if method is ADAM:
            series.append(replace(series[0], name=method.name, shown=levels))
        elif method.per_level or aim is None:
            series += [Series(method.name, method, level, (level,), (level,)) for level in levels]
        else:
            series.append(Series(method.name, method, aim, levels, levels))
    return series


def _points(runner: Runner, series: Series, rates: Sequence[float], seeds: int) -> list[Point]:
    metric = runner.task.metric
    search = {lr: runner.run(series, lr, 0) for lr in (rate * series.method.lr for rate in rates)}

    def error(lr: float) -> float:
        if (cuts := search[lr]) is None:
            return math.inf
        total = sum(cuts[level].validation[metric] for level in series.shown)
        return -total if metric == "accuracy" else total

    lr = min(search, key=error)
    runs = [search[lr], *(runner.run(series, lr, seed) for seed in range(1, seeds))]
    return [
        Point(series.name, level, lr, [cuts[level] if cuts else None for cuts in runs])
        for level in series.shown
    ]
