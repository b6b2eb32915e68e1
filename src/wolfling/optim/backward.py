"""Stepping inside the backward pass, so that the gradients never all exist at once."""

import ctypes
import sys
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from wolfling.optim.base import Optimizer

# glibc seldom reuses the place of a freed tensor for the next one of its size, as aligning that
# takes a few bytes more. Unless the pages are handed back, the peak is as if nothing were freed.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_LARGE = 1 << 22


def step_in_backward(optimizer: Optimizer) -> ExitStack:
    """From now on, update each tensor as its gradient arrives, and free that gradient.

    The weights are those of the ordinary loop. `optimizer.step()` may stay in the loop, where it
    has nothing left to do, and schedulers work as before. Whatever acts between `backward` and
    `step` comes too late: accumulation, clipping, `GradScaler` and averaging over processes.

    Returns:
        A context manager. Leaving it, or calling its `close`, restores ordinary steps.

    Raises:
        RuntimeError: Here, if there are several processes. In `backward`, under
            `create_graph=True`. In `step`, if a tensor has had two gradients since the last call.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"step_in_backward needs a wolfling optimizer, not {type(optimizer)}")
    if optimizer._stepped_early is not None:
        raise RuntimeError("this optimizer already steps in the backward pass")
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError(
            "step_in_backward would use each gradient before the processes have averaged it"
        )

    undo = ExitStack()
    optimizer._stepped_early = {}
    undo.callback(setattr, optimizer, "_stepped_early", None)
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            trainable = param.requires_grad  # A frozen tensor takes no hook, but may thaw later.
            param.requires_grad_()
            hook = param.register_post_accumulate_grad_hook(partial(_step, optimizer, index))
            param.requires_grad_(trainable)
            undo.callback(hook.remove)
    return undo


def _step(optimizer: Optimizer, group: int, param: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("step_in_backward changes weights that create_graph=True still needs")
    if param.grad is None or (counts := optimizer._stepped_early) is None:
        return
    optimizer._advance([((group, id(param)), group, [param])])
    param.grad = None
    if param.is_cpu and param.nbytes >= _LARGE and _trim_heap:
        _trim_heap(0)
    counts[param] = counts.get(param, 0) + 1
    vars(optimizer)["_opt_called"] = True  # Or a scheduler warns that no step came before its own.
