"""Stepping inside the backward pass, so that the gradients never all exist at once."""

import ctypes
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wolfling._compat.optimizers import note_step
from wolfling._compat.tensors import tensor_without_memory
from wolfling.optim import wrappers
from wolfling.optim.base import Optimizer

# glibc seldom reuses the place of a freed tensor for the next one of its size, as aligning that
# takes a few bytes more. Unless the pages are handed back, the peak is as if nothing were freed.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_TRIM_EVERY = 1 << 25  # Bytes of gradients. Each page that is handed back costs a fault later.
_LARGE = 1 << 22


def step_in_backward(optimizer: Optimizer) -> ExitStack:
    """From now on, update each tensor as its gradient arrives, and free that gradient.

    The weights are those of the ordinary loop. `optimizer.step()` may stay in the loop, where it
    has nothing left to do, and schedulers work as before. Whatever acts between `backward` and
    `step` would come too late, so it raises an error: each `.grad` holds a marker that takes no
    memory and refuses to be clipped, unscaled or read.

    Args:
        optimizer: One of this library's.

    Returns:
        A context manager. Leaving it, or calling its `close`, restores ordinary steps.

    Raises:
        ValueError: The optimizer has `max_grad_norm` or `sparsity`, which need every gradient.
        RuntimeError: Here, if there are several processes. In `backward`, under
            `create_graph=True`. In `step`, if a tensor has had two gradients since the last call.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> optimizer = wf.Adam(model.parameters())
        >>> with wf.step_in_backward(optimizer):
        ...     model(torch.ones(4)).backward()
        >>> int(optimizer.state[model.weight]["step"])
        1
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"step_in_backward needs a wolfling optimizer, not {type(optimizer)}")
    if optimizer._early_step:
        raise RuntimeError("this optimizer already steps in the backward pass")
    if wrappers.has_several_processes():
        raise RuntimeError(
            "step_in_backward would use each gradient before the processes have averaged it"
        )
    for group in optimizer.param_groups:
        wrappers.check_one_at_a_time(group)

    undo, steps = ExitStack(), _EarlySteps(optimizer)
    optimizer._early_step = steps.finish_iteration
    optimizer._groups.checks.append(wrappers.check_one_at_a_time)
    undo.callback(steps.close)
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            trainable = param.requires_grad  # A frozen tensor takes no hook, but may thaw later.
            param.requires_grad_()
            undo.enter_context(param.register_hook(partial(_clear_marker, param)))
            undo.enter_context(param.register_post_accumulate_grad_hook(partial(steps.take, index)))
            param.requires_grad_(trainable)
    return undo


class SpentGradient(Tensor):
    """Stands in `.grad` for a gradient that has been used and freed."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if "zero_" in func.__name__:  # `zero_grad(set_to_none=False)` does no harm.
            return args[0] if isinstance(args[0], Tensor) else None
        raise RuntimeError(
            "step_in_backward has already stepped with this gradient and freed it, so it is too "
            "late to clip, unscale or read it: close step_in_backward, or leave out "
            "clip_grad_norm_ and GradScaler"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a gradient that step_in_backward has used and freed>"


def _clear_marker(param: Tensor, grad: object = None) -> None:
    if type(param.grad) is SpentGradient:
        param.grad = None


class _EarlySteps:
    """The steps that have been taken since `optimizer.step()` was last called."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.counts: dict[Tensor, int] = {}
        self.freed = 0

    def take(self, group: int, param: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "step_in_backward changes weights that create_graph=True still needs"
            )
        if param.grad is None:
            return
        self.optimizer._advance((group, param))
        param.grad = tensor_without_memory(SpentGradient, param.grad)
        if param.is_cpu and param.nbytes >= _LARGE and _trim_heap:
            self.freed += param.nbytes
            if self.freed >= _TRIM_EVERY:
                self.freed = 0
                _trim_heap(0)
        self.counts[param] = self.counts.get(param, 0) + 1
        note_step(self.optimizer)

    def finish_iteration(self) -> None:
        """In place of `step`: clear the markers, and step the tensors that `backward` left out."""
        counts, self.counts = self.counts, {}
        for param in counts:
            _clear_marker(param)
        if repeated := [param for param, count in counts.items() if count > 1]:
            raise RuntimeError(
                "step_in_backward cannot accumulate gradients: "
                f"{self.optimizer.name_of(repeated[0])} has taken a step for each one since the "
                "last call of step()"
            )
        for index, group in enumerate(self.optimizer.param_groups):
            for param in group["params"]:
                if param not in counts and (param.grad is not None or group["ema"]):
                    self.optimizer._advance((index, param))

    def close(self) -> None:
        for param in self.counts:
            _clear_marker(param)
        self.optimizer._early_step = None
        self.optimizer._groups.checks.remove(wrappers.check_one_at_a_time)
