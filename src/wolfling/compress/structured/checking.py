"""Try a removal of channels, and keep only the part of it that leaves the function as it was.

Tracing sees operations, not the Python around them, which may hard-code a width or divide by one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wolfling.compress.coverage import named_tensors
from wolfling.compress.narrowing import resize
from wolfling.compress.structured.rules import is_elementwise
from wolfling.model.channels import ChannelGroup, kept_indices
from wolfling.model.copies import Model, working_copy
from wolfling.model.examples import Example, call, mapped, probing, tensors_in
from wolfling.model.operations import Operation, watching

Removal = Mapping[ChannelGroup, Tensor]
"""The indices of the channels that go from each group."""

WHEN_NARROWER = "when they are fewer, the model"
_OTHER_OUTPUTS = "gives other outputs"


class Behaviour(NamedTuple):
    """What a model did in one mode: its outputs, and the numbers in its elementwise arithmetic."""

    outputs: list[Tensor]
    constants: list[Any]


def zeroed(model: Model, removal: Removal) -> Model:
    """Return a copy in which these channels are dead."""
    tensors = named_tensors(model := working_copy(model))
    for group, channels in removal.items():
        group.zero(tensors, channels)
    return model


@torch.no_grad()
def narrowed(model: Model, removal: Removal) -> Model:
    """Return a copy without these channels."""
    tensors = named_tensors(model := working_copy(model))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    values: dict[Tensor, Tensor] = {}
    for (name, axis), kept in kept_indices(removal, shapes).items():
        value = values.get(tensors[name], tensors[name])
        values[tensors[name]] = value.index_select(axis, kept.nonzero()[:, 0].to(value.device))
    resize(model, {tensor: value.shape for tensor, value in values.items()})
    for tensor, value in values.items():
        tensor.copy_(value)
    return model


def failures(
    model: nn.Module, example: Example, removal: Removal, are_dead: bool
) -> dict[ChannelGroup, str]:
    """Find by bisection the groups that cannot lose their channels. The rest can, together.

    Args:
        are_dead: Whether the channels are dead already, so that the model is the reference as it
            is. Otherwise the reference is the model with these channels zeroed.
    """
    tolerance = _tolerance(model)
    original = _behaviours(working_copy(model), example) if are_dead and removal else None
    accepted: dict[ChannelGroup, Tensor] = {}
    failed = {}
    pending = [list(removal)] if removal else []
    while pending:
        groups = pending.pop()
        trial = accepted | {group: removal[group] for group in groups}
        wide = original or _behaviours(zeroed(model, trial), example)
        fault = _difference(wide, _behaviours(narrowed(model, trial), example), tolerance)
        if fault == _OTHER_OUTPUTS and _agree_in_float64(model, example, trial):
            fault = None
        if not fault:
            accepted = trial
        elif len(groups) == 1:
            failed[groups[0]] = f"{WHEN_NARROWER} {fault}"
        else:
            pending += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
    return failed


def _agree_in_float64(model: nn.Module, example: Example, removal: Removal) -> bool:
    """Tell a deep model that only amplifies its rounding errors from one that differs."""
    precise = working_copy(model).to("cpu", torch.float64)
    example = mapped(example, lambda x: x.cpu().double() if x.is_floating_point() else x)
    wide, narrow = (_behaviour(cut(precise, removal), example, False) for cut in (zeroed, narrowed))
    tolerance = torch.finfo(torch.float32).eps ** 0.5
    return isinstance(wide, Behaviour) and not _difference([wide], [narrow], tolerance)


def _behaviours(model: nn.Module, example: Example) -> list[Behaviour | Exception]:
    """Run a model in evaluation mode, and then in training mode."""
    return [_behaviour(model, example, training) for training in (False, True)]


def _behaviour(model: nn.Module, example: Example, training: bool) -> Behaviour | Exception:
    constants: list[str] = []

    def observe(op: Operation) -> None:
        if is_elementwise(op.name):
            constants.extend(repr(value) for value in op.args if isinstance(value, int | float))

    try:
        with probing(model, training), watching(observe):
            outputs = call(model, example)
    except Exception as error:  # A wrong width can fail in any way.
        return error
    return Behaviour(list(tensors_in(outputs)), constants)


def _difference(
    wide: list[Behaviour | Exception], narrow: list[Behaviour | Exception], tolerance: float
) -> str | None:
    for training, (old, new) in enumerate(zip(wide, narrow, strict=True)):
        if isinstance(old, Exception):
            if training:
                continue
            raise old
        if isinstance(new, Exception):
            return f"raises {type(new).__name__}: {str(new).partition(chr(10))[0]}"
        if [x.shape for x in old.outputs] != [x.shape for x in new.outputs]:
            return "gives outputs of other shapes"
        if old.constants != new.constants:
            return "computes with other constants"
        # In training, dropout draws other masks at another width.
        pairs = [] if training else zip(old.outputs, new.outputs, strict=True)
        if not all(_is_close(*pair, tolerance) for pair in pairs):
            return _OTHER_OUTPUTS
    return None


def _is_close(old: Tensor, new: Tensor, tolerance: float) -> bool:
    if not old.is_floating_point() or not old.numel():
        return torch.equal(old, new)
    scale = float(old.nan_to_num(0, 0, 0).abs().float().mean())
    return torch.allclose(new, old, tolerance, tolerance * scale, equal_nan=True)


def _tolerance(model: nn.Module) -> float:
    """Allow for sums in another order: half the digits. A GPU may round float32 to TF32."""
    weights = (weight for weight in model.parameters() if weight.is_floating_point())
    types = {weight.dtype for weight in weights} | {torch.float32}
    if not all(weight.is_cpu for weight in model.parameters()):
        types.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in types) ** 0.5
