"""Running a model on an example input, without a trace left on either."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from wolfling._compat.optimizers import IMPORTED_BY_OPTIMIZERS
from wolfling.model.randomness import seeded

Example = Tensor | tuple[Any, ...] | Mapping[str, Any]
"""A model's input: a tensor, a tuple of arguments or a dict of keyword arguments."""


def call(model: nn.Module, example: Example) -> Any:
    """Run the model on a copy of the example, which is moved to the model's device."""
    device = next((tensor.device for tensor in model.parameters()), None)
    example = mapped(example, lambda tensor: tensor.to(device, copy=True))
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if type(example) is tuple else model(example)


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply a function to each tensor of an example."""
    if isinstance(value, Mapping):
        return {key: mapped(part, change) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(part, change) for part in value)
    return change(value) if isinstance(value, Tensor) else value


def examples_in(data: Iterable[Any]) -> Iterator[Example]:
    """Return each batch's input. A batch is that, a sequence that starts with it, or a dict."""
    return (batch[0] if isinstance(batch, list | tuple) else batch for batch in _batches(data))


def peek(data: Iterable[Any]) -> tuple[Example | None, Iterable[Any]]:
    """Return the first batch's input, if there is one, and all the batches."""
    first = list(islice(rest := _batches(data), 1))
    return next(examples_in(first), None), chain(first, rest)


def _batches(data: Iterable[Any]) -> Iterator[Any]:
    if isinstance(data, Tensor | Mapping | str):
        raise TypeError("data must be batches, such as a DataLoader or inputs.split(100).")
    return iter(data)


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """Find the tensors in a model's output, or in an operation's arguments.

    An attention cache is left out: only the model itself reads it.
    """
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not type(value).__name__.endswith("Cache"):
        seen.add(id(value))
        if isinstance(value, Mapping):
            parts = list(value.values())
        elif isinstance(value, list | tuple | set):
            parts = list(value)
        elif callable(value):
            parts = []
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            parts = [getattr(value, name, None) for name in names]
        for part in parts:
            yield from tensors_in(part, seen)


@contextmanager
def probing(model: nn.Module, training: bool = False) -> Iterator[None]:
    """Run a model eagerly, in one mode, without gradients and with the same random numbers.

    Layers with running statistics stay in evaluation mode. The model's modes and the random
    generator are restored afterwards. For what else it may remember, see `keeping_state`.
    """
    may_be_compiled = IMPORTED_BY_OPTIMIZERS in sys.modules  # Importing it takes 280 MB.
    with (
        in_modes(model, lambda layer: training and not hasattr(layer, "running_mean")),
        torch.no_grad(),
        seeded(0, model),
        torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(),
    ):
        yield


@contextmanager
def in_modes(model: nn.Module, is_training: Callable[[nn.Module], bool]) -> Iterator[None]:
    """Put each layer in training or evaluation mode, and afterwards back in its own."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        for layer in modes:
            layer.training = is_training(layer)
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
