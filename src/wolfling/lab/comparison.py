"""Compare optimizers on a task: search their options, then train from several seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from wolfling.lab.contenders import Contender, parse_contenders
from wolfling.lab.errors import InputError
from wolfling.lab.runs import Rehearsal, Run, run
from wolfling.lab.store import Settings, Store
from wolfling.lab.task import Metric, Task
from wolfling.lab.terminal import progress_bar
from wolfling.lab.training import MakeOptimizer, Training

MAX_SEEDS = 1_000


@dataclass(frozen=True)
class Outcome:
    """How one contender did.

    Attributes:
        chosen: The searched options that validated best, as text; empty without a search.
        search: The run from seed 0 for each setting tried.
        runs: The chosen setting's run from each seed.
    """

    name: str
    chosen: str
    search: dict[str, Run]
    runs: list[Run]

    @property
    def converged(self) -> list[Run]:
        """The runs that did not diverge."""
        return [run for run in self.runs if run.test is not None]


@dataclass(frozen=True)
class Comparison:
    """The outcomes on one task, with every setting behind them."""

    task: Task
    settings: Settings
    outcomes: list[Outcome]


def compare(
    task: Task,
    optimizers: str | Sequence[Contender],
    *,
    seeds: int = 3,
    out: Path | str = "results",
    device: str = "cpu",
) -> Comparison:
    """Train the task with each optimizer. Runs that `out` already holds are not repeated.

    Options given as lists are tried from seed 0, and those with the best final validation score
    go on to the other seeds.

    Args:
        task: The model, data and recipe.
        optimizers: Contenders, or their notation: `"FWAdaBound, Adam(lr=[1e-3, 1e-2])"`.
        seeds: How many runs each optimizer gets, from seeds 0, 1, ...
        out: The folder for results and checkpoints.
        device: Where to train.
    """
    contenders = parse_contenders(optimizers) if isinstance(optimizers, str) else optimizers
    names = [contender.name for contender in contenders]
    if not names or len(set(names)) < len(names):
        raise InputError(f"Give one or more optimizers, each of them once, not {names}.")
    if not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"seeds must be from 1 to {MAX_SEEDS:,}, not {seeds}.")
    rehearsal = Rehearsal(task, device)
    entries = {c.name: _entries(task, c, rehearsal) for c in contenders}
    store = Store(Path(out))
    total_runs = sum(len(tried) + seeds - 1 for tried in entries.values())
    steps = task.epochs * len(task.train)

    with progress_bar(total_runs * steps) as show:
        finished = 0

        def attempt(name: str, entry: _Entry, seed: int) -> Run:
            nonlocal finished
            label = f"{task.name}: {name} {entry.label} seed {seed}"
            result = run(
                partial(Training, entry.task, entry.optimizer, seed=seed, device=device),
                {"task": rehearsal.fingerprint, "optimizer": entry.settings, "seed": seed},
                store,
                lambda training: show(finished * steps + training.steps, label),
            )
            finished += 1
            return result

        outcomes = []
        for name, tried in entries.items():
            search = {entry.label: attempt(name, entry, 0) for entry in tried}
            errors = [_validation_error(search[entry.label], task.metric) for entry in tried]
            best = tried[errors.index(min(errors))]
            runs = [search[best.label], *(attempt(name, best, seed) for seed in range(1, seeds))]
            outcomes.append(Outcome(name, best.label, search, runs))

    options = {name: [entry.settings for entry in tried] for name, tried in entries.items()}
    settings = {"task": task.name, **rehearsal.fingerprint, "seeds": seeds, "optimizers": options}
    return Comparison(task, settings, outcomes)


@dataclass(frozen=True)
class _Entry:
    """One setting of a contender, checked and ready to train."""

    label: str
    task: Task
    optimizer: MakeOptimizer
    settings: Settings


def _entries(task: Task, contender: Contender, rehearsal: Rehearsal) -> list[_Entry]:
    task = replace(task, schedule=contender.schedule or task.schedule)
    total = task.epochs * len(task.train)
    factors = [task.schedule(total * percent // 100, total) for percent in range(0, 100, 5)]
    entries = []
    for searched in contender.candidates():
        label = ", ".join(f"{key}={value!r}" for key, value in searched.items())
        options: dict[str, Any] = {**contender.options, **searched}
        optimizer = partial(contender.optimizer, **options)
        try:
            settings = {**rehearsal.describe(optimizer), "schedule": factors}
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{contender.name} {label}".strip() + f": {error}") from error
        entries.append(_Entry(label, task, optimizer, settings))
    return entries


def _validation_error(run: Run, metric: Metric) -> float:
    """Rank a run: lower is better."""
    if run.test is None:
        return math.inf
    score = run.epochs[-1]["validation"][metric]
    return -score if metric == "accuracy" else score
