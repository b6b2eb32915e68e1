"""Stepping inside the backward pass, so that the gradients never all exist at once."""

import sys
import warnings
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wolfling import heap
from wolfling._compat import autograd
from wolfling._compat.optimizers import note_step
from wolfling._compat.tensors import tensor_without_memory
from wolfling.optim import wrappers
from wolfling.optim.base import Optimizer


def step_in_backward(optimizer: Optimizer) -> ExitStack:
    """From now on, update each tensor as its gradient arrives, and free that gradient.

    The weights are those of the ordinary loop. `optimizer.step()` may stay in the loop, where it
    has nothing left to do, and schedulers work as before. Whatever acts between `backward` and
    `step` would come too late, so it raises an error: each `.grad` holds a marker that takes no
    memory and refuses to be clipped, unscaled or read.

    With glibc, the process also reuses the memory of freed tensors, and hands it back to the system
    whenever it would otherwise raise the peak.

    Under Hugging Face's `Trainer`, pass `optimizers=(optimizer, None)` and set `max_grad_norm=0`.
    Under checkpointing, pass `use_reentrant=False`: with the reentrant kind, no gradient is known
    to be complete until the backward pass ends, so the steps wait for that.

    Args:
        optimizer: One of this library's.

    Returns:
        A context manager. Leaving it, or calling its `close`, restores ordinary steps.

    Raises:
        ValueError: The optimizer has `max_grad_norm` or a `Sparsity`, which need every gradient.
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
    optimizer = wrappers.unwrapped(optimizer)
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
    if any(param.is_cpu for group in optimizer.param_groups for param in group["params"]):
        undo.callback(weakref.finalize(optimizer, heap.tuned().close))  # Whichever comes first.
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            trainable = param.requires_grad  # A frozen tensor takes no hook, but may thaw later.
            param.requires_grad_()
            undo.enter_context(param.register_hook(partial(_clear_marker, param)))
            undo.enter_context(param.register_post_accumulate_grad_hook(partial(steps.take, index)))
            param.requires_grad_(trainable)
    return undo


class SpentGradient(Tensor):
    """Stands in `.grad` for a gradient that has been used and freed.

    Attributes:
        kept_norm: Its norm, if that was taken. `Trainer` logs it, by clipping with no limit.
    """

    kept_norm: Tensor | None = None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        marker, name = args[0], func.__name__
        if "zero_" in name:  # `zero_grad(set_to_none=False)` does no harm.
            return marker if isinstance(marker, Tensor) else None
        if getattr(marker, "kept_norm", None) is not None:
            if name.startswith("linalg_vector_norm") and tuple(args[1:]) in ((), (2,)):
                return marker.kept_norm
            if name.startswith("mul_") and autograd.is_clipping_to_infinity():
                return marker
        raise RuntimeError(
            "step_in_backward has already stepped with this gradient and freed it, so it is too "
            "late to clip, unscale or read it: close step_in_backward, or leave out GradScaler and "
            "clip_grad_norm_ (under Trainer, set max_grad_norm=0)"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a gradient that step_in_backward has used and freed>"


def _clear_marker(param: Tensor, grad: object = None) -> None:
    if type(param.grad) is SpentGradient:
        param.grad = None


class _EarlySteps:
    """Takes the steps that the hooks ask for.

    Attributes:
        counts: Each tensor's steps since `optimizer.step()` was last called.
        waiting: The tensors whose steps wait for the backward pass to end, with their groups.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.counts: dict[Tensor, int] = {}
        self.waiting: dict[Tensor, int] = {}
        self._backward, self._must_wait = -1, False

    def take(self, group: int, param: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "step_in_backward changes weights that create_graph=True still needs"
            )
        if (backward := autograd.current_backward()) != self._backward:
            self._backward = backward
            self._begin_backward()
        if self._must_wait:
            self.waiting[param] = group
        else:
            self._step(group, param)

    def _begin_backward(self) -> None:
        """A reentrant checkpoint hides its layers, so any weight may yet be read and added to."""
        self._must_wait = autograd.is_reentrant()
        if self._must_wait:
            autograd.after_outermost_backward(self._step_waiting)
            warnings.warn(
                "step_in_backward saves no memory under reentrant checkpointing, as its steps wait "
                "for the backward pass to end: pass use_reentrant=False",
                stacklevel=1,
            )

    def _step_waiting(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for param, group in waiting.items():
            self._step(group, param)

    def _step(self, group: int, param: Tensor) -> None:
        if (grad := param.grad) is None or type(grad) is SpentGradient:
            return
        self.optimizer._advance((group, param))
        marker = tensor_without_memory(SpentGradient, grad)
        if "transformers.trainer" in sys.modules and not grad.is_sparse:  # No other loop pays.
            marker.kept_norm = torch.linalg.vector_norm(grad)
        param.grad = marker
        del grad
        if param.is_cpu:
            heap.limit_slack(param.nbytes)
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
