"""The one runner under `compare`, `compress` and `reproduce`: search, seeds, cache and progress."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from wolfling.lab.contenders import Contender
from wolfling.lab.dry_run import DryRun
from wolfling.lab.errors import InputError
from wolfling.lab.fingerprint import fingerprint
from wolfling.lab.runs import Measure, Run, finish
from wolfling.lab.scores import Scores, error
from wolfling.lab.search import Trial
from wolfling.lab.store import Settings, Store
from wolfling.lab.task import Task
from wolfling.lab.terminal import notify, progress_bar
from wolfling.lab.training import Training

MAX_SEEDS = 1_000

Validation = Callable[[Run], Scores | None]
"""The scores by which the runs of a search are ranked."""


@dataclass(frozen=True)
class Outcome:
    """How one contender did.

    Attributes:
        chosen: The searched options that validated best, as text; empty without a search.
        search: The run from seed 0 for each setting tried, by the same text.
        runs: The chosen setting's run from each seed.
        tried: The searched options that each text stands for.
    """

    name: str
    chosen: str
    search: dict[str, Run]
    runs: list[Run]
    tried: dict[str, dict[str, Any]]

    @property
    def options(self) -> dict[str, Any]:
        """The searched options that validated best."""
        return self.tried[self.chosen]

    @property
    def converged(self) -> list[Run]:
        """The runs that did not diverge."""
        return [run for run in self.runs if run.test is not None]


class Experiment:
    """Trains contenders on one task. A run that `out` already holds is not repeated.

    As a context manager it shows a progress bar, and says at the end if runs were reused.

    Args:
        task: The model, data and recipe.
        seeds: How many runs each contender gets, from seeds 0, 1, ...
        out: The folder for results and checkpoints.
        device: Where to train.

    Examples:
        >>> from dataclasses import replace
        >>> from wolfling import lab
        >>> task = replace(lab.load_task("digits"), epochs=1)
        >>> sgd = lab.Contender("SGD", torch.optim.SGD, {"lr": lab.Search(0.1)})
        >>> with lab.Experiment(task, seeds=2) as experiment:
        ...     outcome = experiment.tune(sgd)
        >>> outcome.options["lr"] > 0.1, [run.seed for run in outcome.runs]
        (True, [0, 1])
    """

    def __init__(
        self, task: Task, *, seeds: int = 3, out: Path | str = "results", device: str = "cpu"
    ) -> None:
        if not 1 <= seeds <= MAX_SEEDS:
            raise InputError(f"seeds must be from 1 to {MAX_SEEDS:,}, not {seeds}.")
        self.task, self.seeds, self.out, self.device = task, seeds, Path(out), device
        self.dry_run = DryRun(task, device)
        self._descriptions: dict[str, list[Settings]] = {}
        self._planned = self._done = 0
        self._show: Callable[[float, str], None] = lambda done, label: None
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        self._show = self._exit.enter_context(progress_bar(1))
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._exit.close()
        if kind is None and self.store.reuse:
            notify(f"{self.task.name}: {self.store.reuse}")

    @cached_property
    def store(self) -> Store:
        """The finished runs. Its folder is made only once a run is about to start."""
        return Store(self.out)

    @property
    def settings(self) -> Settings:
        """The task, and every option of every optimizer that has been run."""
        task = {"task": self.task.name, **self.dry_run.settings}
        return {**task, "seeds": self.seeds, "optimizers": self._descriptions}

    def plan(self, contenders: Iterable[Contender]) -> None:
        """Take a step with each first setting, so that a bad one fails before any training."""
        for contender in contenders:
            candidates = contender.candidates()
            for options in candidates:
                self._describe(contender.at(**options), _label(options))
            self.expect((len(candidates) + self.seeds - 1) * self.task.total_steps)

    def expect(self, steps: int) -> None:
        """Add to the steps that the progress bar counts towards."""
        self._planned += steps

    def tune(
        self,
        contender: Contender,
        *,
        measure: Measure | None = None,
        validation: Validation = attrgetter("validation"),
    ) -> Outcome:
        """Try each setting from seed 0, and give the one that validates best the other seeds."""
        tried: dict[str, dict[str, Any]] = {}
        search: dict[str, Run] = {}

        def attempt(options: dict[str, Any]) -> Trial:
            label = _label(options)
            tried[label] = options
            search[label] = self._run(contender.at(**options), 0, label, measure)
            return Trial(options, *error(validation(search[label]), self.task.metric))

        trials = list(map(attempt, contender.candidates()))
        while contender.search and (options := contender.search.after(trials)):
            self.expect(self.task.total_steps)
            trials.append(attempt(options))
        best = min(trials, key=attrgetter("error", "loss")).options
        chosen, winner = _label(best), contender.at(**best)
        others = [self._run(winner, seed, chosen, measure) for seed in range(1, self.seeds)]
        return Outcome(contender.name, chosen, search, [search[chosen], *others], tried)

    def repeat(
        self, contender: Contender, *, steps: int | None = None, measure: Measure | None = None
    ) -> list[Run]:
        """Train one setting from every seed. With `steps`, the schedule is shortened to fit."""
        label = f"{steps:,} steps" if steps else ""
        return [self._run(contender, seed, label, measure, steps) for seed in range(self.seeds)]

    def _run(
        self,
        contender: Contender,
        seed: int,
        label: str,
        measure: Measure | None,
        steps: int | None = None,
    ) -> Run:
        schedule = contender.schedule or self.task.schedule
        task = replace(self.task, schedule=schedule, max_steps=steps or self.task.max_steps)
        description = self._describe(contender, label)
        if description not in (known := self._descriptions.setdefault(contender.name, [])):
            known.append(description)
        settings = {
            "task": self.dry_run.settings,
            "optimizer": description,
            "steps": task.total_steps,
            "measure": fingerprint(measure),
            "seed": seed,
        }
        checkpoint = self.store.path(settings, ".pt")
        text = f"{task.name}: {contender.name} {label} seed {seed}"
        total = max(self._planned, self._done + task.total_steps)

        def show(training: Training) -> None:
            self._show((self._done + training.steps) / total, text)

        def compute() -> dict[str, Any]:
            optimizer = partial(contender.optimizer, **contender.options)
            training = Training(task, optimizer, seed=seed, device=self.device)
            return asdict(finish(training, checkpoint, show, measure))

        run = self.store.remember(settings, compute, Run)
        checkpoint.unlink(missing_ok=True)
        self._done += task.total_steps
        return run

    def _describe(self, contender: Contender, label: str) -> Settings:
        optimizer = partial(contender.optimizer, **contender.options)
        try:
            description = self.dry_run.describe(optimizer)
        except (TypeError, ValueError, RuntimeError) as cause:
            raise InputError(f"{contender.name} {label}".strip() + f": {cause}") from cause
        schedule, total = contender.schedule or self.task.schedule, self.task.total_steps
        return {
            **description,
            "schedule": [schedule(total * part // 20, total) for part in range(20)],
            "code": fingerprint(contender.optimizer, sorted(contender.options.items()), schedule),
        }


def _label(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in options.items())
