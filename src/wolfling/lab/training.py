"""The training loop."""

import math
import random
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from wolfling.lab.contenders import MakeOptimizer, build_optimizer
from wolfling.lab.errors import InputError
from wolfling.lab.scores import Tally, evaluate, on_device
from wolfling.lab.task import Task
from wolfling.lab.timing import clock

BATCH_NORM_BATCHES = 20
"""How many training batches BatchNorm's statistics are recomputed on, where the weights change."""


@dataclass
class History:
    """What a run has measured so far.

    Attributes:
        losses: The loss of every step.
        epochs: One record per finished epoch: the `"train"` and `"validation"` scores, the
            `"seconds"` spent training, and the median `"step_ms"` of `optimizer.step()`.
        diverged: Whether a loss, a score or a gradient stopped being finite.
    """

    losses: list[float] = field(default_factory=list)
    epochs: list[dict[str, Any]] = field(default_factory=list)
    diverged: bool = False


class Training:
    """One model under one optimizer, from one seed.

    Each epoch is seeded afresh, so a run restored between epochs continues bit for bit.
    """

    def __init__(
        self, task: Task, optimizer: MakeOptimizer, *, seed: int = 0, device: str = "cpu"
    ) -> None:
        self.task, self.seed, self.device = task, seed, device
        self.total_steps = task.total_steps
        self.history = History()
        seed_generators(seed)
        self.model = task.model().to(device)
        self.optimizer = build_optimizer(optimizer, self.model, total_steps=self.total_steps)
        self._scheduler = LambdaLR(self.optimizer, lambda t: task.schedule(t, self.total_steps))

    @property
    def steps(self) -> int:
        """How many of `total_steps` are done."""
        return len(self.history.losses)

    @property
    def finished(self) -> bool:
        """Whether every epoch is done or the run has diverged."""
        return self.history.diverged or self._is_complete()

    def _is_complete(self) -> bool:
        return len(self.history.epochs) == self.task.epochs or self.steps == self.task.max_steps

    @contextmanager
    def scored_model(self) -> Iterator[nn.Module]:
        """Yield the model as it is scored: with the optimizer's weight average, if it has one."""
        optimizer: Any = self.optimizer
        if hasattr(optimizer, "averaged") and any(g.get("ema") for g in optimizer.param_groups):
            data = islice(on_device(self.device, self.task.train), BATCH_NORM_BATCHES)
            with optimizer.averaged(self.model, data=data):
                yield self.model
        else:
            yield self.model

    def run_epoch(self, after_step: "Callable[[Training], object] | None" = None) -> None:
        """Train on every batch once and validate, or stop where the run diverges."""
        seed_generators(self.seed, 1 + len(self.history.epochs), self.task.train)
        self.model.train()
        tally, step_seconds, start = Tally(self.task), [], clock(self.device)
        left = self.task.max_steps and self.task.max_steps - self.steps
        try:
            for inputs, targets in islice(on_device(self.device, self.task.train), left):
                step_seconds.append(self._step(inputs, targets, tally))
                if after_step is not None:
                    after_step(self)
            record: dict[str, Any] = {"train": tally.scores()}
            with self.scored_model() as model:
                record["seconds"] = clock(self.device) - start
                record["validation"] = evaluate(model, self.task, self.task.validation)
            record["step_ms"] = 1e3 * statistics.median(step_seconds)
            _require_finite(record["validation"].values())
        except FloatingPointError:
            self.history.diverged = True
        else:
            self.history.epochs.append(record)

    def _step(self, inputs: Tensor, targets: Tensor, tally: Tally) -> float:
        """Learn from one batch, and return the seconds that the optimizer took."""
        self.optimizer.zero_grad()
        outputs = self.model(inputs)
        loss = self.task.loss(outputs, targets)
        value = tally.add(loss, outputs, targets)
        _require_finite([value])
        loss.backward()
        if self.task.clip is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.task.clip)
        start = clock(self.device)
        try:
            self.optimizer.step()
        except Exception:  # An oracle refuses a gradient that has overflowed.
            grads = (p.grad for p in self.model.parameters() if p.grad is not None)
            _require_finite(float(grad.norm()) for grad in grads)
            raise
        seconds = clock(self.device) - start
        self._scheduler.step()
        self.history.losses.append(value)
        return seconds

    def state_dict(self) -> dict[str, Any]:
        """Return everything needed to continue after the last finished epoch."""
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler.state_dict(),
            "history": asdict(self.history),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from what `state_dict` returned."""
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._scheduler.load_state_dict(state["scheduler"])
        self.history = History(**state["history"])


def train(
    task: Task,
    optimizer: MakeOptimizer,
    *,
    seed: int = 0,
    device: str = "cpu",
    after_step: Callable[[Training], object] | None = None,
) -> Training:
    """Train a fresh model to the end. The result holds its `model` and `history`.

    Args:
        task: The problem. Change its recipe with `dataclasses.replace(task, epochs=1)`.
        optimizer: Builds the optimizer from the model's parameters, or from the model if its
            first argument is called `model`. An argument `total_steps` is filled in.
        seed: Fixes the initial weights, the order of the batches and dropout.
        device: Where to train.
        after_step: Called with the run after every step.

    Examples:
        >>> from dataclasses import replace
        >>> from wolfling import lab
        >>> run = lab.train(replace(lab.load_task("digits"), epochs=1), wf.Adam)
        >>> len(run.history.losses)
        24
    """
    training = Training(task, optimizer, seed=seed, device=device)
    while not training.finished:
        training.run_epoch(after_step)
    return training


def seed_generators(seed: int, epoch: int = 0, loader: object = None) -> None:
    """Seed the generators that a loader may use: torch's, NumPy's, Python's and its own."""
    state = int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0])
    for seed_one in (torch.manual_seed, np.random.seed, random.seed):
        seed_one(state)
    for owner in (loader, getattr(loader, "sampler", None)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            generator.manual_seed(state)


def check_device(device: str) -> None:
    """Raise `InputError` unless tensors can be made on the device."""
    try:
        torch.empty(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot use the device {device!r}: {cause}") from error


def _require_finite(values: Iterable[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise FloatingPointError
