"""Reads a saved optimizer, of this library or of `torch.optim`, without changing the live one."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import Tensor

from wolfling.engine import storage
from wolfling.engine.recipe import Recipe
from wolfling.optim.options import Group

FORMAT = 1


def merge_group(live: Group, saved: Group, is_counterpart: Callable[[Group], bool]) -> Group:
    """Return the options to go on with: the saved ones, and the live ones where it has none."""
    name = live["optimizer"]
    if saved.get("format", FORMAT) > FORMAT:
        raise ValueError(
            f"the checkpoint has format {saved['format']}, and this release of wolfling reads up "
            f"to format {FORMAT}: upgrade it"
        )
    if saved.get("optimizer") != name and ("format" in saved or not is_counterpart(saved)):
        origin = saved.get("optimizer", "another optimizer")
        raise ValueError(f"the checkpoint comes from {origin}, not from {name}")
    if len(saved["params"]) != len(live["params"]):
        raise ValueError(
            f"a group of the checkpoint has {len(saved['params'])} parameters, where the "
            f"optimizer's has {len(live['params'])}"
        )
    # How the step is carried out is a choice for this process, not part of the training.
    local = ("params", "backend", "foreach", "fused", "capturable", "differentiable")
    return live | {key: deepcopy(value) for key, value in saved.items() if key not in local}


def copy_state(saved: dict[str, Any], param: Tensor, recipe: Recipe) -> storage.Stored:
    """Return a checked copy of one parameter's state, with its dtypes and bytes as they were."""
    state: storage.Stored = {}
    for name, value in saved.items():
        if isinstance(value, Tensor):
            state[name] = value.detach().to(param.device if value.ndim else "cpu", copy=True)
        elif value is not None:
            state[name] = value
    storage.check(state, param, recipe.slots)
    if "momentum_buffer" in state and dict(recipe.constants).get("dampening") != 0:
        state.setdefault("step", 1)  # torch's SGD has no count. Having a buffer, it has stepped.
    return state
