"""Writes an optimizer's checkpoint, and reads one without changing the live optimizer."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from wolfling.engine import state as engine_state
from wolfling.engine import stored, strides
from wolfling.engine.traced_step import trace_step
from wolfling.methods.spec import StepSpec
from wolfling.optim import distributed_checkpoint, saved_codes
from wolfling.optim.options import SHARED_DEFAULTS, Group
from wolfling.rules.state import COUNTER
from wolfling.sparsity import records as sparsity

FORMAT = 2

_TAG = ("optimizer", "format")
"""The keys under which a group says who wrote it."""
_PREFIXED_TAG = ("wolfling.optimizer", "wolfling.format")
"""The keys that serve instead if the user has one of those."""
_ADDITIONS = ("rule", "sparsity", "max_grad_norm", "ema")
"""Options that are saved only if they are used. So an optimizer that is built with one keeps it."""
_LOCAL = ("params", "backend", "foreach", "fused", "capturable", "differentiable")
"""How the step is carried out is a choice for this process, not part of the training."""


@dataclass(frozen=True)
class Schema:
    """What saving and loading need to know of an optimizer.

    Attributes:
        names: The classes whose checkpoints it takes, its own algorithm's last.
        is_drop_in: Whether `torch.optim` has the same optimizer.
        is_counterpart: Tells whether a group that another library saved is of this algorithm.
        spec_of: Checks a group's options, and returns what its step computes.
        name_of: Names a parameter, for errors.
    """

    names: Sequence[str]
    is_drop_in: bool
    is_counterpart: Callable[[Group], bool]
    spec_of: Callable[[Group], StepSpec]
    name_of: Callable[[Tensor], str]


def tag(group: Group, name: str) -> None:
    """Say in a group who wrote it, leaving alone whatever else it holds under those keys."""
    writer_key, format_key = _TAG
    is_taken = group.get(writer_key, name) != name or group.get(format_key, FORMAT) != FORMAT
    if is_taken or _PREFIXED_TAG[0] in group:
        writer_key, format_key = _PREFIXED_TAG
    group[writer_key] = name
    group[format_key] = FORMAT


def _tag_keys(group: Group) -> tuple[str, ...]:
    """Return the keys that `tag` has written in a group: none if another library saved it."""
    if _PREFIXED_TAG[0] in group:
        return _PREFIXED_TAG
    if _TAG[0] in group and "state_dtype" in group:
        return _TAG
    return ()


def write(packed: StateDict, live_groups: list[Group], schema: Schema) -> StateDict:
    """Finish the checkpoint that torch's `state_dict` has packed."""
    is_distributed = distributed_checkpoint.is_caller()
    state, groups = dict(packed["state"]), packed["param_groups"]
    for live, group in zip(live_groups, groups, strict=False):
        coded = [key for key in group["params"] if saved_codes.names_in(state.get(key))]
        if coded and is_distributed:
            spec = schema.spec_of(live)
            state.update({key: saved_codes.as_values(state[key], spec) for key in coded})
        else:
            state.update({key: saved_codes.guarded(state[key]) for key in coded})

    used = _options_in_use(groups)
    unsaved = set(_ADDITIONS) - used
    if is_distributed and schema.is_drop_in and not used:
        # It demands each saved key of the checkpoint that it loads, which may be torch's.
        unsaved.update(SHARED_DEFAULTS, *map(_tag_keys, groups))
    leave_out = distributed_checkpoint.with_placeholders if is_distributed else _without
    return {**packed, "state": state, "param_groups": [leave_out(one, unsaved) for one in groups]}


def _options_in_use(groups: list[Group]) -> set[str]:
    """Return the shared options that some group has set, but for the choice of a back end."""
    return {
        name
        for name, default in SHARED_DEFAULTS.items()
        if name != "backend" and any(group[name] != default for group in groups)
    }


def _without(group: Group, keys: Collection[str]) -> Group:
    return {key: value for key, value in group.items() if key not in keys}


def read(checkpoint: StateDict, live_groups: list[Group], schema: Schema) -> StateDict:
    """Return the `state` and `param_groups` to go on with, which share nothing with `checkpoint`.

    Raises:
        ValueError: It is malformed, or of another optimizer, other shapes or a newer format.
    """
    saved_groups, saved_state = checkpoint.get("param_groups"), checkpoint.get("state")
    if not (isinstance(saved_groups, list | tuple) and isinstance(saved_state, Mapping)):
        raise ValueError("this is not an optimizer's checkpoint: it needs state and param_groups")
    if len(saved_groups) != len(live_groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, where the optimizer "
            f"has {len(live_groups)}"
        )
    groups, state, others = [], defaultdict[Any, Any](dict), dict(saved_state)
    for live, saved in zip(live_groups, saved_groups, strict=True):
        group = _merge_group(live, saved, schema)
        groups.append(group)
        spec = schema.spec_of(group)
        for param, key in zip(live["params"], saved["params"], strict=True):
            if key not in saved_state:
                continue
            others.pop(key, None)
            try:
                state[param] = _copy_state(saved_state[key], param, spec)
            except ValueError as error:
                name = schema.name_of(param)
                raise ValueError(f"the checkpoint does not fit {name}: {error}") from None
    state.update({key: _copy(value) for key, value in others.items()})  # Those of no parameter.
    return {"state": state, "param_groups": groups}


def _merge_group(live: Group, saved: Any, schema: Schema) -> Group:
    """Return the options to go on with: the saved ones, and the live ones where it has none."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("params"), list | tuple):
        raise ValueError("a group of the checkpoint does not list its parameters")
    saved = distributed_checkpoint.without_placeholders(
        saved, [*SHARED_DEFAULTS, *_tag_keys(live), *_TAG]
    )
    version = _check_origin(saved, schema)
    if len(saved["params"]) != len(live["params"]):
        raise ValueError(
            f"a group of the checkpoint has {len(saved['params'])} parameters, where the "
            f"optimizer's has {len(live['params'])}"
        )
    group = sparsity.without_progress(_without(live, _tag_keys(live)))
    ignored = [*_LOCAL, *_tag_keys(saved)]
    if version == 1:
        ignored += _ADDITIONS  # These were not yet options, so any such key is the user's.
    group.update(deepcopy(_without(saved, ignored)))
    sparsity.check_loaded(group)
    tag(group, schema.names[-1])
    return group


def _check_origin(saved: Group, schema: Schema) -> int:
    """Refuse a group that another algorithm or a newer release has saved. Return its format."""
    if keys := _tag_keys(saved):
        writer, version = map(saved.get, keys)
        is_same_algorithm = writer in schema.names
    else:
        writer, version = "another optimizer", FORMAT
        is_same_algorithm = schema.is_counterpart(saved)
    if not isinstance(version, int) or version > FORMAT:
        raise ValueError(
            f"the checkpoint has format {version!r}, and this release of wolfling reads up to "
            f"format {FORMAT}: upgrade it"
        )
    if not is_same_algorithm:
        raise ValueError(f"the checkpoint comes from {writer}, not from {schema.names[-1]}")
    return version


def _copy_state(saved: Any, param: Tensor, spec: StepSpec) -> stored.Stored:
    """Return a checked copy of one parameter's state, with its dtypes and bytes as they were.

    Entries that a wrapper or the user has put there are copied too.
    """
    if not isinstance(saved, Mapping):
        raise ValueError(f"its state is a {type(saved).__name__}, not a dictionary")
    own = spec.for_tensor(strides.real(param))
    slots = spec.slots | own.slots
    state: stored.Stored = {}
    for name, value in saved.items():
        if name not in slots:
            state[name] = _copy(value, param.device)
        elif value is not None:  # As torch's SGD leaves its buffer.
            is_scalar = isinstance(value, Tensor) and not value.ndim
            state[name] = _copy(value, "cpu" if is_scalar else param.device)
    stored.unguard(state, param)
    if distributed_checkpoint.is_caller():
        saved_codes.from_values(state, slots)
    engine_state.check(state, param, slots)
    _check_complete(state, replace(spec, rule=own.rule))
    for name in saved_codes.names_in(state):
        stored.pair(state, name)
    if "momentum_buffer" in state and "dampening" in spec.variables:
        state.setdefault(COUNTER, 1)  # torch's SGD has no count. Having a buffer, it has stepped.
    return state


def _copy(value: Any, device: torch.device | str | None = None) -> Any:
    """Copy a value, and move the tensors in it to `device` if there is one."""
    if isinstance(value, Tensor):
        return value.detach().to(device or value.device, copy=True)
    if type(value) is dict:
        return {key: _copy(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, device) for item in value)
    return deepcopy(value)


def _check_complete(state: stored.Stored, spec: StepSpec) -> None:
    """Refuse a state that the rule would silently fill up with zeros, or divide by."""
    if not state.keys() & {COUNTER, *spec.rule.state}:
        return
    used = trace_step(spec.free, torch.float32).slots
    needed = [
        name for name, slot in spec.rule.state.items() if name in used and not slot.is_optional
    ]
    if needed and COUNTER in used and spec.rule.second_moment:
        needed.append(COUNTER)
    for name in needed:
        if name not in state:
            raise ValueError(f"its state lacks {name!r}")
    if not 0 <= float(state.get(COUNTER, 0)) < float("inf"):
        raise ValueError(f"its {COUNTER!r} is {float(state[COUNTER])}, not a count")
    for name in spec.method.metadata:
        if not isinstance(state.get(name, 0), int):
            raise ValueError(f"its {name!r} is not an integer")
