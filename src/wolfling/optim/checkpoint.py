"""Writes an optimizer's checkpoint, and reads one without changing the live optimizer."""

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from wolfling._compat import optimizers as private
from wolfling.engine import state as engine_state
from wolfling.engine import stored, strides
from wolfling.engine.formats import scales_of
from wolfling.engine.traced_step import trace_step
from wolfling.methods.spec import StepSpec
from wolfling.optim.options import SHARED_DEFAULTS, Group
from wolfling.rules.state import COUNTER
from wolfling.sparsity import config as sparsity

FORMAT = 2

_TAGS = ("optimizer", "format"), ("wolfling.optimizer", "wolfling.format")
"""The keys that say who wrote a group. The second two serve if the user has one of the first."""
_ADDITIONS = ("rule", "sparsity", "max_grad_norm", "ema")
"""Options that are saved only if they are used. So an optimizer that is built with one keeps it."""
_LOCAL = ("params", "backend", "foreach", "fused", "capturable", "differentiable")
"""How the step is carried out is a choice for this process, not part of the training."""


def tag(group: Group, name: str) -> None:
    """Say in a group who wrote it, leaving alone whatever else it holds under those keys."""
    ours = dict(zip(_TAGS[0], (name, FORMAT), strict=True))
    is_free = all(group.get(key, value) == value for key, value in ours.items())
    group.update(zip(_TAGS[not is_free or _TAGS[1][0] in group], ours.values(), strict=True))


def export(saved: StateDict, is_drop_in: bool) -> StateDict:
    """Finish what torch's `state_dict` has packed."""
    groups = saved["param_groups"]
    used = {
        name
        for name, default in SHARED_DEFAULTS.items()
        if name != "backend" and any(group[name] != default for group in groups)
    }
    dropped = set(_ADDITIONS) - used
    if not private.is_called_by("torch.distributed.checkpoint"):
        saved["state"] = {key: stored.guarded(state) for key, state in saved["state"].items()}
    elif is_drop_in and not used:  # It demands each of these keys of the checkpoint that it loads.
        dropped |= {*SHARED_DEFAULTS, *(key for group in groups for key in _tag_keys(group))}
    saved["param_groups"] = [{k: v for k, v in g.items() if k not in dropped} for g in groups]
    return saved


def _tag_keys(group: Group) -> tuple[str, ...]:
    if _TAGS[1][0] in group:
        return _TAGS[1]
    return _TAGS[0] if "state_dtype" in group and _TAGS[0][0] in group else ()


def merge_group(
    live: Group, saved: Any, names: Collection[str], is_counterpart: Callable[[Group], bool]
) -> Group:
    """Return the options to go on with: the saved ones, and the live ones where it has none.

    Args:
        names: The classes whose checkpoints the optimizer takes, its own algorithm's last.
    """
    if not isinstance(saved, Mapping) or not isinstance(saved.get("params"), list | tuple):
        raise ValueError("a group of the checkpoint does not list its parameters")
    saved, tags = dict(saved), _tag_keys(dict(saved))
    origin, version = (saved.get(key) for key in tags) if tags else ("another optimizer", FORMAT)
    if not isinstance(version, int) or version > FORMAT:
        raise ValueError(
            f"the checkpoint has format {version!r}, and this release of wolfling reads up to "
            f"format {FORMAT}: upgrade it"
        )
    if origin not in names if tags else not is_counterpart(saved):
        raise ValueError(f"the checkpoint comes from {origin}, not from {list(names)[-1]}")
    if len(saved["params"]) != len(live["params"]):
        raise ValueError(
            f"a group of the checkpoint has {len(saved['params'])} parameters, where the "
            f"optimizer's has {len(live['params'])}"
        )
    skipped = (*_LOCAL, *tags, *(_ADDITIONS if version == 1 else ()))
    group = {key: value for key, value in live.items() if key not in _tag_keys(live)}
    if live["sparsity"]:
        group[sparsity.STEP] = 0  # Which starts the ramp, if the checkpoint is of a dense run.
    if sparsity.REMOVED in live:
        group[sparsity.REMOVED] = ""
    group |= {key: deepcopy(value) for key, value in saved.items() if key not in skipped}
    sparsity.check_progress(group)
    return group


def copy_state(saved: Any, param: Tensor, spec: StepSpec) -> stored.Stored:
    """Return a checked copy of one parameter's state, with its dtypes and bytes as they were."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"its state is a {type(saved).__name__}, not a dictionary")
    state: stored.Stored = {}
    for name, value in saved.items():
        if isinstance(value, Tensor):
            state[name] = value.detach().to(param.device if value.ndim else "cpu", copy=True)
        elif value is not None:
            state[name] = value
    stored.unguard(state, param)
    engine_state.check(state, param, spec.slots)
    _check_whole(state, replace(spec, rule=spec.for_tensor(strides.real(param)).rule))
    for name in state:
        if scales_of(name) in state:
            stored.pair(state, name)
    if "momentum_buffer" in state and "dampening" in spec.variables:
        state.setdefault(COUNTER, 1)  # torch's SGD has no count. Having a buffer, it has stepped.
    return state


def _check_whole(state: stored.Stored, spec: StepSpec) -> None:
    """Refuse a state that the rule would silently fill up with zeros, or divide by."""
    if not state.keys() & {COUNTER, *spec.rule.state}:
        return
    used = trace_step(spec.free, torch.float32).slots
    needed = [
        name for name, slot in spec.rule.state.items() if name in used and not slot.is_optional
    ]
    for name in needed + [COUNTER] * bool(needed and COUNTER in used and spec.rule.second_moment):
        if name not in state:
            raise ValueError(f"its state lacks {name!r}")
    if not 0 <= float(state.get(COUNTER, 0)) < float("inf"):
        raise ValueError(f"its {COUNTER!r} is {float(state[COUNTER])}, not a count")
    for name in spec.method.marks:
        if not isinstance(state.get(name, 0), int):
            raise ValueError(f"its {name!r} is not a whole number")
