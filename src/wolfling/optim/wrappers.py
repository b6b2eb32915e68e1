"""Refuses what the tools that wrap an optimizer would silently get wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from wolfling._compat import optimizers as private
from wolfling._compat.tensors import is_flattened_by_fsdp
from wolfling.engine.entry import Settings
from wolfling.engine.traced_step import trace_step
from wolfling.optim.options import Group

_SPANNING = {
    "max_grad_norm": "call torch.nn.utils.clip_grad_norm_ before the step instead",
    "ema": "use torch.optim.swa_utils.AveragedModel instead",
    "sparsity": "use DistributedDataParallel alone, or fully_shard",
}
"""The options that span tensors, each with what to do where an optimizer has only some."""


def unwrapped(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's, Lightning's or `ZeroRedundancyOptimizer`."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)
    return optimizer if inner is None else unwrapped(inner)


def has_several_processes() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def checks_for_builder() -> list[Callable[[Group], None]]:
    """Return what each group must pass, if one of torch's tools is building the optimizer."""
    if has_several_processes() and private.is_called_by("torch.distributed.optim.zero"):
        return [_check_part_of_model]
    if private.is_called_by("torch.distributed.optim.apply_optimizer_in_backward"):
        return [partial(check_one_at_a_time, tool="_apply_optimizer_in_backward")]
    return []


def _check_part_of_model(group: Group) -> None:
    """Refuse the options that span tensors, in an optimizer that has only this process's."""
    for name, remedy in _SPANNING.items():
        if _spans_tensors(group, name):
            raise ValueError(
                f"{name} needs the whole model, but ZeroRedundancyOptimizer gives each process a "
                f"part: {remedy}"
            )


def check_one_at_a_time(group: Group, tool: str = "step_in_backward") -> None:
    """Refuse the options that need every gradient, where each tensor is stepped on its own."""
    for name in ("max_grad_norm", "sparsity"):
        if _spans_tensors(group, name):
            raise ValueError(
                f"{name} needs all the gradients at once, and {tool} frees each as it arrives: "
                "use one or the other"
            )


def _spans_tensors(group: Group, name: str) -> bool:
    return group[name] is not None and group[name] != "fixed"  # Fixed zeros are a tensor's own.


def shape_of(param: torch.Tensor) -> torch.Size:
    return torch.Size() if torch.nn.parameter.is_lazy(param) else param.shape


def check_unflattened(group: Group, settings: Settings, shapes: list[torch.Size]) -> None:
    """Refuse flattened weights, unless the step takes each weight by itself.

    The tools that flatten tensors also share them out, with nothing to tell that they have.

    Args:
        shapes: The group's shapes as they were first given.
    """
    if not (feature := _needs_tensors(group, settings)):
        return
    params = group["params"]
    if any(map(is_flattened_by_fsdp, params)):
        clipping = ", or the model's own clip_grad_norm_" if feature == "max_grad_norm" else ""
        raise RuntimeError(
            f"FullyShardedDataParallel has flattened a group's tensors, so {feature} would see "
            f"only pieces of them: use fully_shard{clipping}"
        )
    are_new_vectors = all(len(s) == 1 and s not in shapes for s in map(shape_of, params))
    if params and are_new_vectors and sum(map(len, shapes)) > len(params):
        raise RuntimeError(
            "a group's tensors have been replaced by a flat one, as DeepSpeed's ZeRO does, so "
            f"{feature} would see only pieces of them: use DistributedDataParallel or fully_shard"
        )


def _needs_tensors(group: Group, settings: Settings) -> str | None:
    """Name what in a group's step looks beyond single weights, if anything does."""
    spec = settings.spec
    if spec.method.name:
        return spec.method.name
    if group["sparsity"]:
        return "Sparsity"
    if spec.clips:
        return "max_grad_norm"
    return None if trace_step(spec, torch.float32).is_separable else "its rule"
