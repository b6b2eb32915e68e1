"""How much of the best rival's loss of accuracy does `Sparsity` avoid?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from torch import nn
from torch.optim import Optimizer

import wolfling as wf
from wolfling.lab import schedules
from wolfling.lab.compression.gradual import GradualPruning
from wolfling.lab.compression.pat import pruning_aware
from wolfling.lab.contenders import Contender
from wolfling.lab.data import Location
from wolfling.lab.errors import check_names
from wolfling.lab.report import Row, Section
from wolfling.lab.scores import error
from wolfling.lab.task import Task
from wolfling.lab.tasks import TASKS
from wolfling.studies.reproduce.study import ADAMW, WEIGHT_DECAY, Study


@dataclass(frozen=True)
class Case:
    """A task's level, and the rates that dense training and each sparse method choose from."""

    level: float
    dense_rates: list[float]
    rates: list[float]


CASES = {
    "fashion-mnist": Case(0.98, [3e-3, 1e-2], [3e-3, 1e-2]),
    "lookup": Case(0.9, [3e-2, 6e-2], [3e-2, 6e-2]),
    "mobilenet": Case(0.95, [1e-2, 2e-2], [1e-2, 2e-2]),
    "cifar10": Case(0.95, [1e-2], [1e-2]),
    "char-transformer": Case(0.9, [6e-3], [1e-2]),
    "minilm": Case(0.8, [1e-4, 2e-4], [1e-4, 3e-4]),
    "minilm-embeddings": Case(0.7, [1e-4], [3e-4]),
    "distilgpt2": Case(0.7, [1e-4, 3e-4], [5e-4, 1.5e-3]),
}


def _sparse(model: nn.Module, level: float, total_steps: int, lr: float) -> Optimizer:
    sparsity = wf.Sparsity(level, total_steps)
    return wf.AdamW(model, lr, weight_decay=WEIGHT_DECAY, sparsity=sparsity)


RIVALS: dict[str, Callable[..., Optimizer]] = {
    "magnitude": partial(GradualPruning, score="magnitude", weight_decay=WEIGHT_DECAY),
    "lamp": partial(GradualPruning, score="lamp", weight_decay=WEIGHT_DECAY),
    "pat": partial(pruning_aware, weight_decay=WEIGHT_DECAY),
}


def run_sparsity(
    study: Study, where: Location, names: Sequence[str], rivals: Sequence[str]
) -> None:
    """Compare on each of the named tasks, and put the ratios at the head of the report."""
    check_names("task", names, CASES)
    check_names("rival", rivals, RIVALS)
    tasks = {name: TASKS[name](where) for name in names}
    rows = [_compare(study, task, CASES[name], rivals) for name, task in tasks.items()]
    text = "What Sparsity loses against dense training, over what the best rival loses."
    if ratios := [row["ratio"] for row in rows if isinstance(row["ratio"], float)]:
        text += f" The mean of {len(ratios)} ratios is {fmean(ratios):.2f}."
    study.sections.insert(0, Section("Ratios", text, rows))


def _compare(study: Study, task: Task, case: Case, rivals: Sequence[str]) -> Row:
    """The rival that validates best from seed 0 goes on to the other seeds."""

    def contender(name: str, make: Callable[..., Optimizer]) -> Contender:
        return Contender(name, partial(make, level=case.level), {"lr": case.rates})

    task = replace(task, schedule=schedules.warmup_linear)
    entered = {name: contender(name, RIVALS[name]) for name in rivals}
    first_round = replace(task, name=f"{task.name}, rivals")
    tried = study.compare(first_round, list(entered.values()), "From seed 0.", seeds=1).outcomes
    rival = min(tried, key=lambda one: error(one.runs[0].validation, task.metric)).name
    finalists = [ADAMW.at(lr=case.dense_rates), contender("Sparsity", _sparse), entered[rival]]
    comparison = study.compare(task, finalists, f"{case.level:.0%} of covered weights are zero.")
    dense, ours, theirs = (
        fmean(error(run.test, task.metric)[0] for run in outcome.runs)
        for outcome in comparison.outcomes
    )
    return {
        "task": task.name,
        "metric": task.metric,
        "Sparsity loses": ours - dense,
        "best rival": rival,
        "it loses": theirs - dense,
        "ratio": (ours - dense) / (theirs - dense) if theirs > dense else None,
    }
