"""The training loop."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from wolfling.lab.errors import InputError
from wolfling.lab.task import Loader, Task
from wolfling.lab.timing import clock

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]
Scores = dict[str, float]
"""The mean `"loss"` and, under its own name, the task's metric."""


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
        self.total_steps = task.epochs * len(task.train)
        self.history = History()
        seed_generators(seed)
        self.model = task.model().to(device)
        self.optimizer = optimizer(self.model.parameters())
        self._scheduler = LambdaLR(self.optimizer, lambda t: task.schedule(t, self.total_steps))

    @property
    def steps(self) -> int:
        """How many of `total_steps` are done."""
        return len(self.history.losses)

    @property
    def finished(self) -> bool:
        """Whether every epoch is done or the run has diverged."""
        return self.history.diverged or len(self.history.epochs) == self.task.epochs

    def run_epoch(self, after_step: "Callable[[Training], object] | None" = None) -> None:
        """Train on every batch once and validate, or stop where the run diverges."""
        seed_generators(self.seed, 1 + len(self.history.epochs))
        self.model.train()
        tally, step_seconds, start = _Tally(self.task), [], time.perf_counter()
        try:
            for inputs, targets in _on(self.device, self.task.train):
                step_seconds.append(self._step(inputs, targets, tally))
                if after_step is not None:
                    after_step(self)
            record: dict[str, Any] = {
                "seconds": time.perf_counter() - start,
                "step_ms": 1e3 * statistics.median(step_seconds),
                "train": tally.scores(),
                "validation": evaluate(self.model, self.task, self.task.validation),
            }
            _require_finite(record["validation"].values())
        except FloatingPointError:
            self.history.diverged = True
        else:
            self.history.epochs.append(record)

    def _step(self, inputs: Tensor, targets: Tensor, tally: "_Tally") -> float:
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
        optimizer: Builds the optimizer from the model's parameters.
        seed: Fixes the initial weights, the order of the batches and dropout.
        device: Where to train.
        after_step: Called with the run after every step.
    """
    training = Training(task, optimizer, seed=seed, device=device)
    while not training.finished:
        training.run_epoch(after_step)
    return training


@torch.no_grad()
def evaluate(model: nn.Module, task: Task, batches: Loader) -> Scores:
    """Score a model on a part of the task's data, and leave it in evaluation mode."""
    model.eval()
    tally = _Tally(task)
    for inputs, targets in _on(next(model.parameters()).device, batches):
        outputs = model(inputs)
        tally.add(task.loss(outputs, targets), outputs, targets)
    return tally.scores()


def seed_generators(seed: int, epoch: int = 0) -> None:
    """Seed the global generators of torch, NumPy and Python, any of which a loader may use."""
    state = int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0])
    for seed_one in (torch.manual_seed, np.random.seed, random.seed):
        seed_one(state)


class _Tally:
    """Running means over batches, weighted by their number of targets."""

    def __init__(self, task: Task) -> None:
        self.metric = task.metric
        self.loss, self.correct, self.count = 0.0, 0, 0

    def add(self, loss: Tensor, outputs: Any, targets: Tensor) -> float:
        """Count a batch and return its loss."""
        value = loss.item()
        self.loss += value * targets.numel()
        self.count += targets.numel()
        if self.metric == "accuracy":
            if targets.is_floating_point() or outputs.ndim != targets.ndim + 1:
                raise InputError('Accuracy needs class indices as targets; try metric="loss".')
            self.correct += int(torch.count_nonzero(outputs.argmax(1) == targets))
        return value

    def scores(self) -> Scores:
        loss = self.loss / self.count
        scores = {
            "accuracy": 100 * self.correct / self.count,
            "perplexity": torch.tensor(loss, dtype=torch.float64).exp().item(),  # May be inf.
            "loss": loss,
        }
        return {name: scores[name] for name in ("loss", self.metric)}


def _on(device: str | torch.device, batches: Loader) -> Iterator[tuple[Tensor, Tensor]]:
    return ((inputs.to(device), targets.to(device)) for inputs, targets in batches)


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
