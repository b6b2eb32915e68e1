"""One run of a study: trained, cut at its levels, measured and remembered."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from wolfling.lab.compression.cuts import By, Measurement, cut, measure
from wolfling.lab.compression.methods import Goal, Method
from wolfling.lab.runs import Rehearsal, resume
from wolfling.lab.store import Settings, Store
from wolfling.lab.task import Task
from wolfling.lab.training import Training, seed_generators


@dataclass(frozen=True)
class Series:
    """The runs of a method that share one rate.

    Attributes:
        aim: The level that they train for.
        scored: The levels at which each run is cut.
        shown: Those of them on which the rate is chosen, and which are reported.
    """

    name: str
    method: Method
    aim: float
    scored: tuple[float, ...]
    shown: tuple[float, ...]


@dataclass
class Runner:
    """Trains on one task, and reports each step to `show` with a label."""

    task: Task
    by: By
    device: str
    rehearsal: Rehearsal
    store: Store
    show: Callable[[float, str], None]
    finished: int = 0

    @property
    def steps(self) -> int:
        """The length of a run."""
        return self.task.epochs * len(self.task.train)

    def describe(self, series: Series, lr: float) -> Settings:
        """Return all that a run depends on but its seed."""
        model, schedule = self.rehearsal.model, self.task.schedule
        return {
            "task": self.rehearsal.fingerprint,
            "method": series.method.name,
            "optimizer": self.rehearsal.describe(lambda _: self._optimizer(model, series, lr)),
            "schedule": [schedule(self.steps * part // 20, self.steps) for part in range(20)],
            "by": self.by,
            "levels": series.scored,
        }

    def run(self, series: Series, lr: float, seed: int) -> dict[float, Measurement] | None:
        """Return the measurement at each scored level, or `None` if training diverged."""
        settings = {**self.describe(series, lr), "seed": seed}
        checkpoint = self.store.path(settings, ".pt")
        label = f"{self.task.name}: {series.name} lr={lr:g} seed {seed}"

        def compute() -> list[dict[str, Any]]:
            seed_generators(seed)
            model = self.task.model()
            training = Training(
                replace(self.task, model=lambda: model),
                lambda _: self._optimizer(model, series, lr),
                seed=seed,
                device=self.device,
            )
            start = self.finished * self.steps
            resume(training, checkpoint, lambda _: self.show(start + training.steps, label))
            levels = () if training.history.diverged else series.scored
            cuts = (cut(model, self.task, self.by, level) for level in levels)
            return [asdict(measure(smaller, self.task)) for smaller in cuts]

        records = self.store.remember(settings, compute)
        checkpoint.unlink(missing_ok=True)
        self.finished += 1
        cuts = zip(series.scored, records, strict=False)
        return {level: Measurement(**record) for level, record in cuts} or None

    def _optimizer(self, model: nn.Module, series: Series, lr: float) -> Optimizer:
        return series.method.optimizer(model, Goal(self.by, series.aim, self.steps), lr)
