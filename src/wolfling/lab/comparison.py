"""Compare optimizers on a task: which one, at which rate, and how much sooner."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from wolfling.lab.contenders import Contender
from wolfling.lab.errors import InputError
from wolfling.lab.experiment import Experiment, Outcome
from wolfling.lab.notation import parse_contenders
from wolfling.lab.store import Settings
from wolfling.lab.task import Task
from wolfling.lab.time_to_score import TimeToScore, time_to_score


@dataclass(frozen=True)
class Comparison:
    """The outcomes on one task, with every setting behind them.

    Attributes:
        time_to_score: How soon each reaches the baseline's final score, if there was a baseline.
        reuse: A sentence on the runs that came from an earlier command, if any did.
    """

    task: Task
    settings: Settings
    outcomes: list[Outcome]
    time_to_score: TimeToScore | None = None
    reuse: str = field(default="", compare=False)


def compare(
    task: Task,
    optimizers: str | Sequence[Contender],
    *,
    baseline: str | None = None,
    seeds: int = 3,
    out: Path | str = "results",
    device: str = "cpu",
) -> Comparison:
    """Train the task with each optimizer. Runs that `out` already holds are not repeated.

    An optimizer that is given no `lr` has one searched for. Its settings are tried from seed 0, and
    the one with the best final validation score goes on to the other seeds.

    Args:
        task: The model, data and recipe.
        optimizers: Contenders, or their notation: `"FWAdaBound, Adam(lr=[1e-3, 1e-2])"`.
        baseline: The name of one of them. Each then also trains on shortened schedules, to find
            how soon it reaches the baseline's final validation score.
        seeds: How many runs each optimizer gets, from seeds 0, 1, ...
        out: The folder for results and checkpoints.
        device: Where to train.

    Examples:
        >>> from dataclasses import replace
        >>> from wolfling import lab
        >>> task = replace(lab.load_task("digits"), epochs=1)
        >>> [adam] = lab.compare(task, "Adam(lr=[1e-5, 1e-2])", seeds=1).outcomes
        >>> adam.chosen
        'lr=0.01'
    """
    given = parse_contenders(optimizers) if isinstance(optimizers, str) else optimizers
    contenders = [contender.searching() for contender in given]
    names = [contender.name for contender in contenders]
    if not names or len(set(names)) < len(names):
        raise InputError(f"Give one or more optimizers, each of them once, not {names}.")
    baseline = baseline and _named(baseline, names)
    with Experiment(task, seeds=seeds, out=out, device=device) as experiment:
        experiment.plan(contenders)
        if baseline:
            experiment.expect(len(contenders) * seeds * task.total_steps)
        outcomes = [experiment.tune(contender) for contender in contenders]
        times = time_to_score(experiment, contenders, outcomes, baseline) if baseline else None
    settings = {**experiment.settings, **({"baseline": baseline} if baseline else {})}
    return Comparison(task, settings, outcomes, times, experiment.store.reuse)


def _named(wanted: str, names: list[str]) -> str:
    """Find a contender by its name, in any case, and without its options if that is clear."""
    short = [name for name in names if name.partition("(")[0].casefold() == wanted.casefold()]
    if wanted not in names and len(short) != 1:
        raise InputError(f"The baseline must be one of {names}, not {wanted!r}.")
    return wanted if wanted in names else short[0]
