"""Try a removal of channels, and keep only the part of it that leaves the function as it was.

Tracing sees operations, not the Python around them, which may hard-code a width or divide by one.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wolfling.compress.narrowing import resize
from wolfling.compress.structured.probes import Probe
from wolfling.compress.structured.rules import is_elementwise
from wolfling.model.channels import ChannelGroup, kept_indices
from wolfling.model.comparing import OTHER_OUTPUTS, difference, tolerance_for
from wolfling.model.copies import Model, working_copy
from wolfling.model.examples import mapped
from wolfling.model.operations import Operation
from wolfling.model.tensors import named_tensors

Cuts = Mapping[ChannelGroup, Tensor]
"""The indices of the channels that go from each group."""

WHEN_NARROWER = "when they are fewer, the model"


class Behaviour(NamedTuple):
    """What a model did in one run: its outputs, and the numbers in its elementwise arithmetic."""

    outputs: list[Tensor]
    constants: set[str]


def zeroed(model: Model, cuts: Cuts) -> Model:
    """Return a copy in which nothing reads these channels."""
    tensors = named_tensors(model := working_copy(model))
    for group, channels in cuts.items():
        for part in group.readers(tensors):
            part.index_fill_(0, channels.to(part.device), 0)
    return model


@torch.no_grad()
def narrowed(model: Model, cuts: Cuts) -> Model:
    """Return a copy without these channels."""
    tensors = named_tensors(model := working_copy(model))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    values: dict[Tensor, Tensor] = {}
    for (name, axis), kept in kept_indices(cuts, shapes).items():
        value = values.get(tensors[name], tensors[name])
        values[tensors[name]] = value.index_select(axis, kept.nonzero()[:, 0].to(value.device))
    resize(model, {tensor: value.shape for tensor, value in values.items()})
    for tensor, value in values.items():
        tensor.copy_(value)
    return model


def failures(
    model: nn.Module, probes: Sequence[Probe], cuts: Cuts, are_dead: bool
) -> dict[ChannelGroup, str]:
    """Find by bisection the groups that cannot lose their channels. The rest can, together.

    Args:
        are_dead: Whether the channels are dead already, so that the model is the reference as it
            is. Otherwise the reference is the model with these channels zeroed.
    """
    original = _behaviours(working_copy(model), probes) if are_dead and cuts else None
    accepted: dict[ChannelGroup, Tensor] = {}
    failed = {}
    pending = [list(cuts)] if cuts else []
    while pending:
        groups = pending.pop()
        trial = accepted | {group: cuts[group] for group in groups}
        wide = original or _behaviours(zeroed(model, trial), probes)
        fault = _fault(model, trial, probes, wide)
        if not fault:
            accepted = trial
        elif len(groups) == 1:
            failed[groups[0]] = f"{WHEN_NARROWER} {fault}"
        else:
            pending += [groups[len(groups) // 2 :], groups[: len(groups) // 2]]
    return failed


def _fault(
    model: nn.Module, cuts: Cuts, probes: Sequence[Probe], wide: Sequence[Behaviour]
) -> str | None:
    """Say what the narrowed model first does otherwise than the wide one."""
    narrow, tolerance = narrowed(model, cuts), tolerance_for(model)
    for probe, old in zip(probes, wide, strict=True):
        try:
            new = _behaviour(narrow, probe)
        except Exception as error:  # A wrong width can fail in any way.
            first_line = str(error).partition("\n")[0]
            return f"raises {type(error).__name__}{probe.condition}: {first_line}"
        if new.constants != old.constants:
            return f"computes with other constants{probe.condition}"
        fault = difference(old.outputs, new.outputs, tolerance)
        # In training, dropout draws other masks at another width.
        if fault == OTHER_OUTPUTS and (probe.training or _agree_in_float64(model, cuts, probe)):
            continue
        if fault:
            return fault + probe.condition
    return None


def _agree_in_float64(model: nn.Module, cuts: Cuts, probe: Probe) -> bool:
    """Tell a deep model that only amplifies its rounding errors from one that differs."""
    precise = working_copy(model).to("cpu", torch.float64)
    example = mapped(probe.example, lambda x: x.cpu().double() if x.is_floating_point() else x)
    probe = probe._replace(example=example)
    try:
        wide, narrow = (_behaviour(cut(precise, cuts), probe) for cut in (zeroed, narrowed))
    except Exception:  # The model does not run in float64.
        return False
    return not difference(wide.outputs, narrow.outputs, torch.finfo(torch.float32).eps ** 0.5)


def _behaviours(model: nn.Module, probes: Sequence[Probe]) -> list[Behaviour]:
    return [_behaviour(model, probe) for probe in probes]


def _behaviour(model: nn.Module, probe: Probe) -> Behaviour:
    constants: set[str] = set()

    def observe(op: Operation) -> None:
        # Integers are positions and choices, which may follow the data.
        is_real = isinstance(op.result, Tensor) and op.result.is_floating_point()
        if is_real and is_elementwise(op.name):
            constants.update(repr(value) for value in op.args if isinstance(value, int | float))

    return Behaviour(probe.run(model, observe), constants)
