"""Refuses what the tools that wrap an optimizer would silently get wrong."""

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


def has_several_processes() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_built_by_zero() -> bool:
    """Tell whether `ZeroRedundancyOptimizer` is building an optimizer for some of the tensors."""
    return has_several_processes() and private.is_called_by("torch.distributed.optim.zero")


def check_whole_model(group: Group) -> None:
    """Refuse the options that span tensors, in an optimizer that has only this process's."""
    for name, remedy in _SPANNING.items():
        if group[name] is not None:
            raise ValueError(
                f"{name} needs the whole model, but ZeroRedundancyOptimizer gives each process a "
                f"part: {remedy}"
            )


def check_one_at_a_time(group: Group) -> None:
    """Refuse the options that need every gradient, where each tensor is stepped on its own."""
    for name in ("max_grad_norm", "sparsity"):
        if group[name] is not None:
            raise ValueError(
                f"{name} needs all the gradients at once, and step_in_backward frees each as it "
                "arrives: use one or the other"
            )


def shape_of(param: torch.Tensor) -> torch.Size:
    return torch.Size() if torch.nn.parameter.is_lazy(param) else param.shape


def check_whole_tensors(group: Group, settings: Settings, shapes: list[torch.Size]) -> None:
    """Refuse flattened weights, if the step must see each whole. `shapes` are as first given."""
    spec, params = settings.spec, group["params"]
    if (
        not (spec.method.name or settings.has_budget)
        and trace_step(spec, torch.float32).is_separable
    ):
        return
    seer = spec.method.name or ("Sparsity" if settings.has_budget else "its rule")
    if any(map(is_flattened_by_fsdp, params)):
        raise RuntimeError(
            f"FullyShardedDataParallel has flattened a group's tensors, so {seer} cannot see each "
            "one whole: use fully_shard"
        )
    is_new_vector = (len(shape) == 1 and shape not in shapes for shape in map(shape_of, params))
    if params and all(is_new_vector) and sum(map(len, shapes)) > len(params):
        raise RuntimeError(
            "a group's tensors have been replaced by a flat one, as DeepSpeed's ZeRO does, so "
            f"{seer} cannot see each one whole: use DistributedDataParallel or fully_shard"
        )
