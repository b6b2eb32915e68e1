"""How much sooner than tuned AdamW do Muon and SpectralFWAdaBound reach its validation score?

Each figure comes from finished runs, whose schedule was shortened to fit. The steps that a score
takes and the time of an iteration are measured apart, since the first do not depend on what else
the machine is doing, and the second can then be interleaved.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from statistics import geometric_mean, median
from typing import Any

import wolfling as wf
from wolfling.lab import schedules, timing
from wolfling.lab.contenders import Contender, build_optimizer
from wolfling.lab.data import Location
from wolfling.lab.errors import check_names
from wolfling.lab.experiment import Experiment, Outcome
from wolfling.lab.report import Estimate, Row, Section
from wolfling.lab.runs import Run, mean_error
from wolfling.lab.scores import on_device
from wolfling.lab.search import Search
from wolfling.lab.task import Task
from wolfling.lab.tasks import TASKS
from wolfling.studies.reproduce import unseen
from wolfling.studies.reproduce.study import ADAMW, Study

CHALLENGERS = Contender("Muon", wf.Muon), Contender("SpectralFWAdaBound", wf.SpectralFWAdaBound)
TIMING_ROUNDS = 15


@dataclass(frozen=True)
class Protocol:
    """How a task is raced.

    Attributes:
        load: Gives the task.
        rates: Where the search of AdamW starts, and then that of each challenger.
        share: The share of AdamW's steps on which the challengers search. At 1, no run is
            shortened.
        steps: AdamW's, if not the task's own.
    """

    load: Callable[[Location], Task]
    rates: tuple[float, float, float]
    share: float = 0.5
    steps: int | None = None


CHOSEN_ON = {
    "cifar10": Protocol(TASKS["cifar10"], (0.01, 0.032, 0.04), share=0.45),
    "mobilenet": Protocol(TASKS["mobilenet"], (0.005, 0.02, 0.02), share=0.55),
    "char-transformer": Protocol(TASKS["char-transformer"], (0.006, 0.03, 0.04), share=0.45),
    "char-lstm": Protocol(TASKS["char-lstm"], (0.08, 0.06, 0.08), share=0.4),
    "fashion-mnist": Protocol(TASKS["fashion-mnist"], (0.004, 0.006, 0.02), share=0.3),
}
"""The tasks on which the challengers' defaults were chosen."""

PROTOCOLS = CHOSEN_ON | {
    "vit": Protocol(unseen.vit, (0.005, 0.02, 0.04)),
    "char-convolutions": Protocol(unseen.char_convolutions, (0.02, 0.02, 0.04)),
    "minilm": Protocol(TASKS["minilm"], (3e-4, 1e-3, 1e-3), share=1, steps=50),
}


@dataclass(frozen=True)
class Entrant:
    """One optimizer on one task.

    Attributes:
        outcome: Its search and seeds.
        runs: The runs at its chosen rate, by their number of steps.
        milliseconds: The time of its iteration in each round.
    """

    outcome: Outcome
    runs: dict[int, list[Run]]
    milliseconds: list[float]


def run_muon(study: Study, where: Location, names: list[str]) -> None:
    """Race on some of the tasks in `PROTOCOLS`, and add the tables."""
    check_names("task", names, PROTOCOLS)
    tasks = {name: _load(PROTOCOLS[name], where) for name in names}
    times, scores, rates = list[Row](), list[Row](), list[Row]()
    for name, task in tasks.items():
        study.data[name] = entrants = race(study, task, PROTOCOLS[name])
        times += time_rows(task, entrants)
        scores += _score_rows(task, entrants)
        rates += _rate_rows(task, entrants)
    text = "Steps are interpolated between the two lengths on either side of the target."
    for challenger in CHALLENGERS:
        own = [row for row in times if row["optimizer"] == challenger.name]
        gains: dict[Any, Any] = {row["task"]: row["times sooner"] for row in own}
        if all(gains.get(name) for name in CHOSEN_ON):
            mean = geometric_mean(gains[name] for name in CHOSEN_ON)
            text += f" {challenger.name}'s geometric mean on {', '.join(CHOSEN_ON)} is {mean:.2f}."
    study.sections += [
        Section("Time to AdamW's score", text, times),
        Section("Scores", "Final validation scores at the chosen rates.", scores),
        Section("Rates", "The search, from seed 0.", rates),
    ]


def _load(protocol: Protocol, where: Location) -> Task:
    task = protocol.load(where)
    steps = protocol.steps or task.max_steps
    return replace(task, schedule=schedules.warmup_linear, max_steps=steps)


def race(study: Study, task: Task, protocol: Protocol) -> list[Entrant]:
    """Tune AdamW on all the steps and the others on a share, then find the length that each needs.

    AdamW comes first in the result. It takes that share from one seed too, to show that it needs
    its steps.
    """
    total, steps = task.total_steps, round(protocol.share * task.total_steps)
    contenders = [
        contender.at(lr=Search(start, factor=2))
        for contender, start in zip((ADAMW, *CHALLENGERS), protocol.rates, strict=True)
    ]
    experiment = partial(Experiment, seeds=study.seeds, out=study.out, device=study.device)
    with experiment(task) as complete:
        outcomes = [complete.tune(contenders[0])]
    with experiment(replace(task, max_steps=steps)) as short:
        outcomes += map(short.tune, contenders[1:])
        tuned = [one.at(**found.options) for one, found in zip(contenders, outcomes, strict=True)]
        runs = [{total: outcomes[0].runs}, *({steps: found.runs} for found in outcomes[1:])]
        if steps < total:
            target = mean_error(outcomes[0].runs, task.metric)
            for contender, own in zip(tuned[1:], runs[1:], strict=True):
                _bracket(own, task, target, partial(short.repeat, contender))
            with experiment(task, seeds=1) as single:
                runs[0][steps] = single.repeat(tuned[0], steps=steps)
    study.settings[task.name] = complete.settings, short.settings
    return list(map(Entrant, outcomes, runs, iteration_times(task, tuned, study.device)))


def _bracket(
    runs: dict[int, list[Run]], task: Task, target: float, run: Callable[..., list[Run]]
) -> None:
    """Add lengths, a tenth of AdamW's apart, until one reaches the target and one does not."""
    (steps,) = runs
    reaches = mean_error(runs[steps], task.metric) <= target
    stride = max(1, task.total_steps // 10) * (-1 if reaches else 1)
    while 0 < (steps := steps + stride) <= task.total_steps:
        runs[steps] = run(steps=steps)
        if (mean_error(runs[steps], task.metric) <= target) != reaches:
            return


def steps_needed(errors: Mapping[int, float], target: float) -> float | None:
    """Interpolate between the shortest length that reaches the target and the one before it."""
    enough = min((steps for steps, found in errors.items() if found <= target), default=None)
    before = max((steps for steps in errors if enough and steps < enough), default=None)
    if enough is None or before is None:
        return enough
    spare = (target - errors[enough]) / (errors[before] - errors[enough])
    return enough - spare * (enough - before)


def iteration_times(task: Task, contenders: Sequence[Contender], device: str) -> list[list[float]]:
    """Time iterations, from fetching the batch to the step, in milliseconds."""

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


def time_rows(task: Task, entrants: Sequence[Entrant]) -> Iterator[Row]:
    """Each optimizer's time is the steps that it needs, times the time of its iteration."""
    adamw, *challengers = entrants
    target = mean_error(adamw.outcome.runs, task.metric)

    def steps_of(entrant: Entrant) -> float | None:
        errors = {steps: mean_error(runs, task.metric) for steps, runs in entrant.runs.items()}
        return steps_needed(errors, target)

    for challenger in challengers:
        theirs, ours = steps_of(adamw), steps_of(challenger)
        rounds = zip(challenger.milliseconds, adamw.milliseconds, strict=True)
        cost = median(own / baseline for own, baseline in rounds)
        yield {
            "task": task.name,
            "optimizer": challenger.outcome.name,
            "AdamW (steps)": theirs and round(theirs),
            "steps": ours and round(ours),
            "AdamW (ms)": median(adamw.milliseconds),
            "iteration (times AdamW's)": cost,
            "times sooner": theirs / (ours * cost) if ours and theirs else None,
        }


def _score_rows(task: Task, entrants: Sequence[Entrant]) -> Iterator[Row]:
    for entrant in entrants:
        outcome = entrant.outcome
        for steps, runs in sorted(entrant.runs.items(), reverse=True):
            setting = {"optimizer": outcome.name, "lr": f"{outcome.options['lr']:g}"}
            yield {"task": task.name, **setting, "steps": steps, **_scores(runs)}


def _rate_rows(task: Task, entrants: Sequence[Entrant]) -> Iterator[Row]:
    for outcome in (entrant.outcome for entrant in entrants):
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
