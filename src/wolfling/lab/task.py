"""What is trained: a model, its data in three parts, and a loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor, nn

from wolfling.lab import schedules
from wolfling.lab.errors import InputError

Metric = Literal["accuracy", "perplexity", "loss"]


class Loader(Protocol):
    """Pairs of inputs and targets that can be read again and again, such as a `DataLoader`."""

    def __iter__(self) -> Iterator[Any]: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Batches:
    """A loader over tensors in memory, which slices whole batches instead of collating rows.

    Shuffling draws from torch's global generator, which the training loop seeds.

    Attributes:
        inputs: One row for each example.
        targets: Likewise.
        size: The examples in a batch. The last batch may have fewer.
        shuffle: Whether each pass takes a new order.
        transform: Applied to each batch of inputs.

    Examples:
        >>> from wolfling import lab
        >>> [len(inputs) for inputs, _ in lab.Batches(torch.ones(5, 3), torch.ones(5), size=2)]
        [2, 2, 1]
    """

    inputs: Tensor
    targets: Tensor
    size: int
    shuffle: bool = False
    transform: Callable[[Tensor], Tensor] = lambda inputs: inputs

    def __post_init__(self) -> None:
        if len(self.inputs) != len(self.targets):
            raise InputError(f"{len(self.inputs)} inputs came with {len(self.targets)} targets.")
        if self.size < 1:
            raise InputError(f"The batch size must be at least 1, not {self.size}.")

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = (torch.randperm if self.shuffle else torch.arange)(len(self.inputs))
        for rows in order.split(self.size):
            yield self.transform(self.inputs.index_select(0, rows)), self.targets[rows]

    def __len__(self) -> int:
        return -(-len(self.inputs) // self.size)

    def head(self, count: int) -> "Batches":
        """Keep only the first examples."""
        return replace(self, inputs=self.inputs[:count], targets=self.targets[:count])


@dataclass(frozen=True)
class Task:
    """A supervised problem and its training recipe.

    Attributes:
        model: Builds a fresh, untrained model. It is called once per run, after seeding.
        train: The batches that the optimizer sees.
        validation: The batches on which options are chosen.
        test: The batches behind the reported figures.
        loss: Maps the model's outputs and the targets to a scalar.
        metric: What ranks runs. For accuracy, the classes lie along dimension 1 or the last one.
        epochs: Passes over `train`.
        schedule: The factor on the learning rate at each step.
        clip: The largest L2 norm that the gradient may have, if any.
        name: Shown in reports.
        note: What a reader of the results should know, such as the data's source.
        max_steps: Ends a run after this many steps, with the schedule shortened to fit.

    Examples:
        >>> from wolfling import lab
        >>> part = lab.Batches(torch.randn(40, 3), torch.randint(2, (40,)), size=10)
        >>> lab.Task(lambda: nn.Linear(3, 2), part, part, part, epochs=5).total_steps
        20
    """

    model: Callable[[], nn.Module]
    train: Loader
    validation: Loader
    test: Loader
    loss: Callable[[Any, Tensor], Tensor] = nn.functional.cross_entropy
    metric: Metric = "accuracy"
    epochs: int = 3
    schedule: schedules.Schedule = schedules.linear
    clip: float | None = None
    name: str = "task"
    note: str = ""
    max_steps: int | None = None

    @property
    def total_steps(self) -> int:
        """The length of a run."""
        steps = self.epochs * len(self.train)
        return min(steps, self.max_steps or steps)

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise InputError("model must be a function that builds a new model for each run.")
        if self.metric not in get_args(Metric):
            raise InputError(f"metric must be one of {get_args(Metric)}, not {self.metric!r}.")
        if self.epochs < 1:
            raise InputError(f"epochs must be at least 1, not {self.epochs}.")
        if self.max_steps is not None and self.max_steps < 1:
            raise InputError(f"max_steps must be at least 1, not {self.max_steps}.")
        for part in ("train", "validation", "test"):
            loader = getattr(self, part)
            if not hasattr(loader, "__len__") or len(loader) == 0:
                raise InputError(f"{part} must be a DataLoader or a list of at least one batch.")
