"""One training run that survives interruption, and what is kept of it."""

import pickle
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

import wolfling
from wolfling.files import atomic
from wolfling.lab.errors import InputError
from wolfling.lab.scores import Scores, error, evaluate
from wolfling.lab.task import Metric
from wolfling.lab.training import Training, seed_generators

CHECKPOINT_SECONDS = 30.0
"""The least time between checkpoints, which are taken at the end of an epoch."""

Measure = Callable[[nn.Module], Any]
"""Returns whatever else is to be kept of a trained model, as plain data."""


@dataclass(frozen=True)
class Run:
    """The measurements of one run.

    Attributes:
        steps: Where each window of steps ends.
        losses: The mean training loss in each window.
        epochs: As in `History`.
        test: The final model's scores, or `None` if the run diverged.
        state_bytes: The size of the optimizer's state.
        backends: What ran the optimizer's last step, if it says.
        measured: What the experiment's `Measure` returned, if it had one.
    """

    seed: int
    steps: list[int]
    losses: list[float]
    epochs: list[dict[str, Any]]
    test: Scores | None
    state_bytes: int
    backends: list[str]
    measured: Any = None

    @property
    def validation(self) -> Scores | None:
        """The final model's validation scores, or `None` if the run diverged."""
        return self.epochs[-1]["validation"] if self.test else None

    @property
    def seconds(self) -> float:
        """The time spent training, without evaluation."""
        return sum(epoch["seconds"] for epoch in self.epochs)


def mean_error(runs: list[Run], metric: Metric) -> float:
    """Return the runs' mean validation error, which is infinite if one diverged."""
    return fmean(error(run.validation, metric)[0] for run in runs)


def finish(
    training: Training,
    checkpoint: Path,
    after_step: Callable[[Training], object],
    measure: Measure | None,
) -> Run:
    """Finish a run, from its checkpoint if there is one, and checkpoint it on the way."""
    if checkpoint.exists():
        training.load_state_dict(_load(checkpoint))
    saved = time.monotonic()
    while not training.finished:
        training.run_epoch(after_step)
        if time.monotonic() - saved >= CHECKPOINT_SECONDS:
            with atomic(checkpoint) as file:
                torch.save(training.state_dict(), file)
            saved = time.monotonic()
    return _record(training, measure)


def _load(checkpoint: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            if member := archive.testzip():  # torch.load checks no checksum.
                raise zipfile.BadZipFile(member)
        return torch.load(checkpoint, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, OSError, ValueError) as cause:
        raise InputError(
            f"The checkpoint {checkpoint} is truncated or damaged. "
            "Delete it to start that run again."
        ) from cause


def _record(training: Training, measure: Measure | None) -> Run:
    task, history = training.task, training.history
    test = measured = None
    if not history.diverged:
        seed_generators(training.seed)  # So that a resumed run is measured as an unbroken one is.
        with training.scored_model() as model:
            test = evaluate(model, task, task.test)
            measured = measure(model) if measure else None
    window = min(100, max(1, training.total_steps // 30))
    starts = range(0, training.steps, window)
    return Run(
        seed=training.seed,
        steps=[min(start + window, training.steps) for start in starts],
        losses=[fmean(history.losses[start : start + window]) for start in starts],
        epochs=history.epochs,
        test=test,
        state_bytes=wolfling.state_bytes(training.optimizer),
        backends=sorted(getattr(training.optimizer, "backends", list)()),
        measured=measured,
    )
