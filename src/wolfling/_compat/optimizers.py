"""Private parts of `torch.optim` and of the tools that wrap its optimizers."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.optim import optimizer as _module

_Function = TypeVar("_Function", bound=Callable[..., Any])

IMPORTED_BY_OPTIMIZERS = "torch._dynamo"
"""A large module that torch imports when the first optimizer of any kind is built."""


def outside_compile(function: _Function) -> _Function:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)


def is_observed(optimizer: Any) -> bool:
    """Whether a step may have hooks to run, or a profiler to report to."""
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _module._global_optimizer_pre_hooks
            or _module._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
    except AttributeError:
        return True


def load_hooks(optimizer: Any, when: str) -> Iterable[Callable[..., Any]]:
    """The hooks that run `"pre"` or `"post"` `load_state_dict`."""
    return getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", {}).values()


def note_step(optimizer: Any) -> None:
    """Keep a scheduler from warning that no step came before its own."""
    optimizer._opt_called = True


def is_called_by(module: str) -> bool:
    """Whether code of a module or package is among the callers.

    Some of torch's tools need another answer than a direct caller does, and do not say who asks.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(module):
        frame = frame.f_back
    return frame is not None


def inner_tensors(value: Any) -> list[Any] | None:
    """The tensors that a wrapper, such as a shard or a quantised tensor, holds its data in."""
    flatten = getattr(value, "__tensor_flatten__", None)
    return flatten and [getattr(value, name) for name in flatten()[0]]
