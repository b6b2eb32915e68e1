"""An optimizer to try, and the settings to try it with."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from wolfling.lab.errors import InputError
from wolfling.lab.schedules import Schedule
from wolfling.lab.search import Search

MAX_CANDIDATES = 1_000
STATES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}

MakeOptimizer = Callable[..., Optimizer]
"""An optimizer's class, or a function that builds one. See `build_optimizer`."""


@dataclass(frozen=True)
class Contender:
    """An optimizer in an experiment.

    Attributes:
        name: Its label in tables and plots.
        optimizer: Called with the model's parameters and the options. It gets the model itself if
            its first argument is called `model` or is annotated as a module, and the length of
            the run if it has an argument `total_steps`.
        options: Keyword arguments. Each value of a list is tried. `"lr"` may also be a `Search`.
        schedule: Replaces the task's schedule, if given.

    Examples:
        >>> from wolfling import lab
        >>> lab.Contender("SGD", wf.SGD, {"lr": [0.01, 0.1], "momentum": 0.9}).candidates()
        [{'lr': 0.01}, {'lr': 0.1}]
    """

    name: str
    optimizer: MakeOptimizer
    options: Mapping[str, Any] = field(default_factory=dict)
    schedule: Schedule | None = None

    @property
    def search(self) -> Search | None:
        """The search for a rate, if there is one."""
        rate = self.options.get("lr")
        return rate if isinstance(rate, Search) else None

    def candidates(self) -> list[dict[str, Any]]:
        """Return every combination of the options that are lists, and of a search's first rates."""
        options = {**self.options, **({"lr": self.search.first()} if self.search else {})}
        grid = {key: value for key, value in options.items() if isinstance(value, list)}
        count = math.prod(map(len, grid.values()))
        if not 1 <= count <= MAX_CANDIDATES:
            raise InputError(
                f"{self.name} has {count:,} settings to try; give 1 to {MAX_CANDIDATES:,}."
            )
        return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]

    def at(self, **options: Any) -> "Contender":
        """Return a copy with these options set."""
        return replace(self, options={**self.options, **options})

    def searching(self) -> "Contender":
        """Return a copy that searches around the optimizer's default rate, unless it has a rate."""
        rate = parameters(self.optimizer).get("lr")
        is_bound = isinstance(self.optimizer, partial) and "lr" in self.optimizer.keywords
        if "lr" in self.options or is_bound or rate is None:
            return self
        default = getattr(self.optimizer, "usual_lr", rate.default)
        has_default = isinstance(default, int | float) and default > 0
        return self.at(lr=Search(default) if has_default else Search())


def parameters(function: MakeOptimizer) -> Mapping[str, inspect.Parameter]:
    """Return the arguments that a function or class takes, by name."""
    return inspect.signature(function).parameters


def build_optimizer(make: MakeOptimizer, model: nn.Module, **offered: Any) -> Optimizer:
    """Call `make` with the model or its parameters, and with whatever it names of `offered`."""
    named = parameters(make)
    first = next(iter(named.values()), None)
    takes_model = first and (first.name == "model" or "Module" in str(first.annotation))
    bound = make.keywords if isinstance(make, partial) else {}
    wanted = {name: value for name, value in offered.items() if name in named.keys() - bound}
    return make(model if takes_model else model.parameters(), **wanted)
