"""How much sooner than tuned AdamW does Muon reach the same validation score?

Each figure comes from finished runs, whose schedule was shortened to fit. The steps that a score
takes and the time of an iteration are measured apart, since the first do not depend on what else
the machine is doing, and the second can then be interleaved.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from statistics import fmean, geometric_mean, median
from typing import Any

import wolfling as wf
from wolfling.lab import schedules, timing
from wolfling.lab.contenders import Contender, build_optimizer
from wolfling.lab.data import Location
from wolfling.lab.errors import InputError
from wolfling.lab.experiment import Experiment, Outcome
from wolfling.lab.report import Estimate, Row, Section
from wolfling.lab.runs import Run
from wolfling.lab.scores import error, on_device
from wolfling.lab.search import Search
from wolfling.lab.task import Metric, Task
from wolfling.lab.tasks import TASKS
from wolfling.studies.reproduce.study import ADAMW, Study

MUON = Contender("Muon", wf.Muon)


@dataclass(frozen=True)
class Protocol:
    """How a task is raced.

    Attributes:
        adamw: The rates that AdamW tries on the whole budget.
        muon: The rates that Muon tries.
        share: The share of the budget on which it tries them. At 1, no run is shortened.
        budget: The number of steps, if not the task's own.
    """

    adamw: Search | list[float]
    muon: Search | list[float]
    share: float = 0.5
    budget: int | None = None


_around = partial(Search, factor=2)
PROTOCOLS = {
    "cifar10": Protocol(_around(0.01), _around(0.016), share=0.55),
    "mobilenet": Protocol(_around(0.01), _around(0.02)),
    "char-transformer": Protocol([0.006, 0.012], [0.015, 0.03], share=0.45),
    "char-lstm": Protocol(_around(0.08), _around(0.06)),
    "fashion-mnist": Protocol(_around(0.004), _around(0.006)),
    "minilm": Protocol([1e-4, 3e-4], [3e-4, 1e-3], share=1, budget=50),
}
HEADLINE = ("cifar10", "mobilenet", "char-transformer", "char-lstm")
TIMING_ROUNDS = 15


@dataclass(frozen=True)
class Race:
    """Both optimizers on one task.

    Attributes:
        outcomes: AdamW's search and seeds, then Muon's.
        runs: The runs at each optimizer's chosen rate, by its name and their number of steps.
        milliseconds: An iteration's time under AdamW and under Muon, in each round.
    """

    outcomes: tuple[Outcome, Outcome]
    runs: dict[str, dict[int, list[Run]]]
    milliseconds: list[list[float]]


def run_muon(study: Study, where: Location, names: list[str]) -> None:
    """Race on some of the tasks in `PROTOCOLS`, and add the tables."""
    for name in set(names) - PROTOCOLS.keys():
        raise InputError(f"Unknown task {name!r}. Choose from {', '.join(PROTOCOLS)}.")
    tasks = [replace(TASKS[name](where), schedule=schedules.warmup_linear) for name in names]
    rows: dict[str, list[Row]] = {"times": [], "scores": [], "rates": []}
    for name, task in zip(names, tasks, strict=True):
        budget = replace(task, max_steps=PROTOCOLS[name].budget)
        study.data[name] = found = race(study, budget, PROTOCOLS[name])
        rows["times"].append(time_row(budget, found))
        rows["scores"] += _score_rows(budget, found)
        rows["rates"] += _rate_rows(budget, found)
    gains: dict[Any, Any] = {row["task"]: row["times sooner"] for row in rows["times"]}
    text = "Muon's steps are interpolated between the two lengths on either side of the target."
    if all(gains.get(name) for name in HEADLINE):
        mean = geometric_mean(gains[name] for name in HEADLINE)
        text += f" The geometric mean over {', '.join(HEADLINE)} is {mean:.2f}."
    study.sections += [
        Section("Time to AdamW's score", text, rows["times"]),
        Section("Scores", "Final validation scores at the chosen rates.", rows["scores"]),
        Section("Rates", "The search, from seed 0.", rows["rates"]),
    ]


def race(study: Study, task: Task, protocol: Protocol) -> Race:
    """Tune AdamW on the whole budget and Muon on a share, then find the length that Muon needs."""
    total, steps = task.total_steps, round(protocol.share * task.total_steps)
    experiment = partial(Experiment, seeds=study.seeds, out=study.out, device=study.device)
    with experiment(task) as whole:
        adamw = whole.tune(ADAMW.at(lr=protocol.adamw))
    with experiment(replace(task, max_steps=steps)) as short:
        muon = short.tune(MUON.at(lr=protocol.muon))
        tuned = ADAMW.at(**adamw.options), MUON.at(**muon.options)
        runs = {ADAMW.name: {total: adamw.runs}, MUON.name: {steps: muon.runs}}
        if steps < total:
            target = mean_error(adamw.runs, task.metric)
            _bracket(runs[MUON.name], task, target, lambda n: short.repeat(tuned[1], steps=n))
            with experiment(task, seeds=1) as single:
                runs[ADAMW.name][steps] = single.repeat(tuned[0], steps=steps)
    study.settings[task.name] = whole.settings, short.settings
    return Race((adamw, muon), runs, iteration_times(task, tuned, study.device))


def _bracket(
    runs: dict[int, list[Run]], task: Task, target: float, run: Callable[[int], list[Run]]
) -> None:
    """Add lengths, a tenth of the budget apart, until one reaches the target and one does not."""
    (steps,) = runs
    reaches = mean_error(runs[steps], task.metric) <= target
    stride = max(1, task.total_steps // 10) * (-1 if reaches else 1)
    while 0 < (steps := steps + stride) <= task.total_steps:
        runs[steps] = run(steps)
        if (mean_error(runs[steps], task.metric) <= target) != reaches:
            return


def steps_needed(errors: Mapping[int, float], target: float) -> float | None:
    """Interpolate between the shortest length that reaches the target and the one before it."""
    enough = min((steps for steps, found in errors.items() if found <= target), default=None)
    before = max((steps for steps in errors if enough and steps < enough), default=None)
    if enough is None or before is None:
        return enough
    return enough - (enough - before) * (target - errors[enough]) / (
        errors[before] - errors[enough]
    )


def mean_error(runs: list[Run], metric: Metric) -> float:
    return fmean(error(run.validation, metric)[0] for run in runs)


def iteration_times(
    task: Task, contenders: tuple[Contender, ...], device: str
) -> list[list[float]]:
    """Time whole iterations, from fetching the batch to the step, in milliseconds."""

    def trial(contender: Contender) -> timing.Trial:
        model = task.model().to(device).train()
        optimizer = build_optimizer(partial(contender.optimizer, **contender.options), model)
        batches: Iterator[Any] = (b for part in repeat(task.train) for b in on_device(device, part))

        def iterate() -> None:
            inputs, targets = next(batches)
            optimizer.zero_grad()
            task.loss(model(inputs), targets).backward()
            optimizer.step()

        return lambda: 1e3 * timing.seconds(iterate, device)

    return timing.interleave(list(map(trial, contenders)), TIMING_ROUNDS)


def time_row(task: Task, found: Race) -> Row:
    """Each optimizer's time is the steps that it needs, times the time of its iteration."""
    target = mean_error(found.outcomes[0].runs, task.metric)
    theirs, ours = (
        steps_needed({n: mean_error(r, task.metric) for n, r in runs.items()}, target)
        for runs in found.runs.values()
    )
    cost = median(muon / adamw for adamw, muon in zip(*found.milliseconds, strict=True))
    return {
        "task": task.name,
        "AdamW (steps)": theirs and round(theirs),
        "Muon (steps)": ours and round(ours),
        "AdamW (ms)": median(found.milliseconds[0]),
        "Muon's iteration (times AdamW's)": cost,
        "times sooner": theirs / (ours * cost) if ours and theirs else None,
    }


def _score_rows(task: Task, found: Race) -> Iterator[Row]:
    for outcome in found.outcomes:
        for steps, runs in sorted(found.runs[outcome.name].items(), reverse=True):
            setting = {"optimizer": outcome.name, "lr": f"{outcome.options['lr']:g}"}
            yield {"task": task.name, **setting, "steps": steps, **_scores(runs)}


def _rate_rows(task: Task, found: Race) -> Iterator[Row]:
    for outcome in found.outcomes:
        rates = {outcome.tried[label]["lr"]: run for label, run in outcome.search.items()}
        for rate in sorted(rates):
            setting = {"optimizer": outcome.name, "lr": f"{rate:g}"}
            yield {"task": task.name, **setting, **_scores([rates[rate]])}


def _scores(runs: list[Run]) -> Row:
    scores = [run.validation or {} for run in runs]
    columns = {"accuracy (%)": "accuracy", "loss": "loss"}
    return {
        heading: Estimate.of(one.get(name, float("nan")) for one in scores)
        for heading, name in columns.items()
    }
