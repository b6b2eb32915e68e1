"""One training run that survives interruption, and what is kept of it."""

import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import wolfling
from wolfling.lab.errors import InputError
from wolfling.lab.store import Settings, Store, atomic
from wolfling.lab.task import Task
from wolfling.lab.training import (
    MakeOptimizer,
    Scores,
    Training,
    check_device,
    evaluate,
    seed_generators,
)

CHECKPOINT_SECONDS = 30.0
"""The least time between checkpoints, which are taken at the end of an epoch."""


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
    """

    seed: int
    steps: list[int]
    losses: list[float]
    epochs: list[dict[str, Any]]
    test: Scores | None
    state_bytes: int
    backends: list[str]


class Rehearsal:
    """A task's model with one batch's gradients, for trying optimizers before any long run.

    Its `fingerprint` tells tasks apart by what they do: the recipe, the initial weights, the
    first batches of each part of the data, and the first loss.
    """

    def __init__(self, task: Task, device: str) -> None:
        check_device(device)
        seed_generators(0)
        self.model = task.model().to(device)
        self.start = {name: value.clone() for name, value in self.model.state_dict().items()}
        parts = (task.train, task.validation, task.test)
        batches = [batch for part in parts for batch in islice(part, 8)]
        if not all(len(batch) == 2 and all(map(torch.is_tensor, batch)) for batch in batches):
            raise InputError("Each batch must be a pair of tensors: inputs and targets.")
        inputs, targets = batches[0]
        loss = task.loss(self.model(inputs.to(device)), targets.to(device))
        loss.backward()
        tensors = [*self.start.values(), *(tensor for batch in batches for tensor in batch), loss]
        self.fingerprint = {
            "batches": [len(part) for part in parts],
            "metric": task.metric,
            "epochs": task.epochs,
            "clip": task.clip,
            "device": device,
            "contents": zlib.crc32(repr([_checksum(tensor) for tensor in tensors]).encode()),
        }

    def describe(self, make_optimizer: MakeOptimizer) -> Settings:
        """Return an optimizer's class and full options.

        It takes a step too, so that bad options are refused and kernels compiled before timing.
        """
        self.model.load_state_dict(self.start)
        optimizer = make_optimizer(self.model.parameters())
        groups = optimizer.state_dict()["param_groups"]
        optimizer.step()
        return {
            "class": f"{type(optimizer).__module__}.{type(optimizer).__name__}",
            "groups": groups,
        }


def resume(
    training: Training, checkpoint: Path, after_step: Callable[[Training], object] | None = None
) -> None:
    """Finish a run, from its checkpoint if there is one, and checkpoint it on the way."""
    if checkpoint.exists():
        training.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))
    saved = time.monotonic()
    while not training.finished:
        training.run_epoch(after_step)
        if time.monotonic() - saved >= CHECKPOINT_SECONDS:
            with atomic(checkpoint) as file:
                torch.save(training.state_dict(), file)
            saved = time.monotonic()


def run(
    start: Callable[[], Training],
    settings: Settings,
    store: Store,
    after_step: Callable[[Training], object] | None = None,
) -> Run:
    """Return the run with these settings, training whatever part of it the store lacks."""
    checkpoint = store.path(settings, ".pt")

    def compute() -> dict[str, Any]:
        training = start()
        resume(training, checkpoint, after_step)
        return asdict(_measure(training))

    result = Run(**store.remember(settings, compute))
    checkpoint.unlink(missing_ok=True)
    return result


def _measure(training: Training) -> Run:
    task, history = training.task, training.history
    window = min(100, max(1, training.total_steps // 30))
    starts = range(0, training.steps, window)
    return Run(
        seed=training.seed,
        steps=[min(start + window, training.steps) for start in starts],
        losses=[fmean(history.losses[start : start + window]) for start in starts],
        epochs=history.epochs,
        test=None if history.diverged else evaluate(training.model, task, task.test),
        state_bytes=wolfling.state_bytes(training.optimizer),
        backends=sorted(getattr(training.optimizer, "backends", list)()),
    )


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
