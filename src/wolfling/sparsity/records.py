"""How parameter groups hold a `Sparsity` as plain data, so that checkpoints need no pickle.

A group's `"sparsity"` is None, `"fixed"`, or JSON text. `keys.py` lists what it holds beside that.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from wolfling.model.channels import Channels
from wolfling.model.selection import is_covered
from wolfling.sparsity import schedule
from wolfling.sparsity.config import Sparsity
from wolfling.sparsity.coverage import Coverage
from wolfling.sparsity.groupings import channel
from wolfling.sparsity.keys import EXCLUDED, INPUT_AXES, REMOVED, STEP, Group, steps_taken

FIXED = "fixed"

Models = Callable[[], Sequence[nn.Module]]
"""Finds the modules that hold an optimizer's parameters, which may take a while."""


def check(name: str, value: Any) -> str | None:
    """Check a serialised group's `"sparsity"`."""
    is_text = isinstance(value, str) and (value == FIXED or value.startswith('{"'))
    if value is not None and not is_text:
        raise ValueError(
            f"{name} must be None, 'fixed' or like wf.Sparsity(0.9, total_steps), not {value!r}"
        )
    return value


def has_level(group: Group) -> bool:
    """Tell whether a serialised group has a `Sparsity`."""
    return group["sparsity"] not in (None, FIXED)


@lru_cache(maxsize=256)
def from_text(text: str) -> Sparsity:
    try:
        options = json.loads(text)
        if isinstance(options.get("by"), dict):
            options["by"] = Channels.from_dict(options["by"])
        return Sparsity(**options)
    except (TypeError, json.JSONDecodeError):
        raise ValueError(f"{text} does not describe a Sparsity") from None


def _to_text(sparsity: Sparsity) -> str:
    names = "level", "total_steps", "uniform", "min_size"
    options = {name: getattr(sparsity, name) for name in names}
    if sparsity.by != "weight":
        options["by"] = sparsity.by.to_dict() if isinstance(sparsity.by, Channels) else sparsity.by
    return json.dumps(options)


def serialise(groups: list[Group], find_models: Models) -> None:
    """Replace each group's `Sparsity` by plain data, or raise `ValueError` and change nothing."""
    pending = [group for group in groups if isinstance(group.get("sparsity"), Sparsity)]
    if not pending:
        return
    coverage = Coverage(groups, find_models())
    serialised = [group | _record(group, groups, coverage) for group in pending]
    for text in {group["sparsity"] for group in serialised}:
        _check_covers_something(text, [*groups, *serialised])
    for group, new in zip(pending, serialised, strict=True):
        group.update(new)


def _record(group: Group, groups: list[Group], coverage: Coverage) -> Group:
    """Return the keys that stand for a group's `Sparsity`."""
    sparsity, params = group["sparsity"], group["params"]
    spared = coverage.spared(sparsity.exclude)
    dense = spared.union(filter(coverage.is_misshapen, params))
    if isinstance(sparsity.by, Channels):
        record = _record_channels(sparsity, sparsity.by, groups, coverage, spared)
    else:
        coverage.refuse_adapters(param for param in params if param not in spared)
        record = {"sparsity": _to_text(sparsity)}
    if sparsity.by == "block":
        dense.update(filter(coverage.is_table, params))
        record[INPUT_AXES] = list(map(coverage.input_axis, params))
    excluded = [index for index, param in enumerate(params) if param in dense]
    return record | {EXCLUDED: excluded, STEP: group.get(STEP, 0)}


def _record_channels(
    sparsity: Sparsity,
    channels: Channels,
    groups: list[Group],
    coverage: Coverage,
    spared: set[Tensor],
) -> Group:
    others = [group for group in groups if group.get("sparsity") != sparsity]
    spared = spared | {param for group in others for param in group["params"] if param.ndim > 1}
    if own := channel.by_index(channels, groups, coverage, spared, sparsity.min_size):
        return {"sparsity": _to_text(replace(sparsity, by=own)), REMOVED: ""}

    # A group that is added later has no channels of its own. It joins the run that is going on.
    for group in others:
        text = group.get("sparsity")
        removes_channels = isinstance(text, str) and text != FIXED and REMOVED in group
        if removes_channels and replace(from_text(text), by=channels) == sparsity:
            return {"sparsity": text, REMOVED: group[REMOVED]}
    raise ValueError(
        "Sparsity covers nothing: each group of channels is read by a frozen layer, touches "
        f"an excluded one, or has at most {sparsity.min_size:,} weights (min_size).\n{channels}"
    )


def _check_covers_something(text: str, groups: list[Group]) -> None:
    sparsity = from_text(text)
    sharing = (group for group in groups if group["sparsity"] == text)
    tensors = (param for group in sharing for param in covered(group))
    if not isinstance(sparsity.by, Channels) and next(tensors, None) is None:
        raise ValueError(
            "Sparsity covers nothing: no trainable weight matrix that is neither excluded nor "
            f"under weight_norm has over {sparsity.min_size:,} entries. Lower its min_size."
        )


def covered(group: Group) -> Iterator[Tensor]:
    """Yield the tensors that a group's `Sparsity` applies to."""
    min_size, excluded = from_text(group["sparsity"]).min_size, set(group.get(EXCLUDED, ()))
    for index, param in enumerate(group["params"]):
        if param.requires_grad and index not in excluded and is_covered(param, min_size):
            yield param


def level_reached(group: Group) -> float:
    """Return the level to which a group's ramp has risen."""
    sparsity, step = from_text(group["sparsity"]), steps_taken(group)
    if isinstance(sparsity.by, Channels):
        return sparsity.level * schedule.channel_share_at(step, sparsity.total_steps)
    return schedule.level_at(sparsity.level, step, sparsity.total_steps)


def without_progress(group: Group) -> Group:
    """Return a group with its ramp at the start, as the checkpoint of a dense run leaves it."""
    return group | {key: start for key, start in ((STEP, 0), (REMOVED, "")) if key in group}


def check_loaded(group: Group) -> None:
    """Refuse a loaded group whose record of its `Sparsity` is malformed."""
    steps_taken(group)
    check("sparsity", group["sparsity"])
    by = from_text(group["sparsity"]).by if has_level(group) else None
    if isinstance(by, Channels):
        channel.removed_in(group.get(REMOVED, ""), by)
    elif by == "block":
        axes, params = group.get(INPUT_AXES), group["params"]
        if not (isinstance(axes, list | tuple) and len(axes) == len(params)) or any(
            axis not in range(max(2, param.ndim)) for axis, param in zip(axes, params, strict=True)
        ):
            raise ValueError(f"{INPUT_AXES} does not list an axis of each parameter")
