"""`channels` and `shrink`."""

import warnings
from collections.abc import Iterator

import torch
from torch import nn

from wolfling.compress.coverage import check_dense
from wolfling.compress.structured.checking import WHEN_NARROWER, Cuts, failures, narrowed
from wolfling.compress.structured.dead import count_faint, dead_channels, weights_of
from wolfling.compress.structured.grouping import Findings, trace_groups
from wolfling.compress.structured.probes import Use, probes_for
from wolfling.compress.structured.rules import NOT_UNDERSTOOD
from wolfling.compress.structured.unseen import UNFED, UNREACHED
from wolfling.model.channels import ChannelGroup, Channels, Tensors, Whole, layer_of
from wolfling.model.copies import Model
from wolfling.model.layers import Kind
from wolfling.model.matrices import matrices
from wolfling.model.tensors import named_tensors


def channels(model: nn.Module, example: Use, *others: Use) -> Channels:
    """Find the groups of channels that must be removed together.

    A channel is one output of a layer, with everything that it is tied to through residual sums,
    concatenations, depthwise layers, BatchNorm, gates and flattening. An attention head counts as
    one channel, and so does a group of a GroupNorm. The model is traced on the examples and on a
    few variations of them, and each group is then checked by narrowing a copy. Channels that are
    outputs, that a norm or softmax mixes, or that reach an operation which is not understood stay
    whole, and the result says why.

    Args:
        model: Any module. It is left as it is.
        example: An input: a tensor, a tuple of arguments or a dict of keyword arguments. Or a
            function that takes the model, such as `lambda model: model.encode(x)`.
        others: More examples, one for each other path that you use.

    Returns:
        The groups, for `by=` in `Sparsity` and `prune`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        >>> wf.channels(model, torch.randn(1, 20))
        Groups of channels that can be removed: 1
          0     64  read by 2
        Groups that stay whole: 1
          2     10  they are outputs
    """
    check_dense(model)
    probes = probes_for(model, [example, *others])
    found = trace_groups(model, probes)
    trial = {group: torch.arange(0, group.width, 3) for group in found.groups}
    found.whole |= failures(model, probes, trial, are_dead=False)
    groups = tuple(group for group in found.groups if group not in found.whole)
    tensors = named_tensors(model)
    shapes = {s.tensor: tuple(tensors[s.tensor].shape) for group in groups for s in group.spans}
    whole = [Whole(group.name, group.width, reason) for group, reason in found.whole.items()]
    whole += _other_whole_layers(model, found)
    return Channels(groups, tuple(whole), shapes, dict(model.named_parameters()))


def shrink(model: Model, example: Use, *others: Use) -> Model:
    """Return a copy of the model without its dead channels, made of ordinary narrower layers.

    A channel is dead when every layer that reads it has zeros there, as after training with
    `Sparsity(by=channels(...))` or after `prune(by=channels(...))`. The copy computes the same
    function, which is checked on the examples and on variations of them. It can be trained
    further, with a new optimizer, and exported like any other model. Each group keeps at least one
    channel, and a group whose readers have yet to learn, as in a new LoRA, keeps all.

    Args:
        model: Any module. It is left as it is.
        example: An input, or a function that takes the model, as for `channels`.
        others: More examples, one for each other path that you use.

    Warns:
        UserWarning: Some channels stay because the model's use of them is not understood, or
            because their weights are only nearly zero.

    Examples:
        >>> model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        >>> example = torch.randn(1, 20)
        >>> pruned = wf.prune(model, 0.75, by=wf.channels(model, example))
        >>> wf.shrink(pruned, example)[0]
        Linear(in_features=20, out_features=16, bias=True)
    """
    check_dense(model)
    probes = probes_for(model, [example, *others])
    found = trace_groups(model, probes)
    weights = weights_of(model, found.groups)
    dead = dead_channels(weights, found.groups)
    found.whole |= failures(model, probes, dead, are_dead=True)
    _warn_of_doubts(found.whole)
    _warn_of_faint_channels(weights, found.groups, dead)
    return narrowed(model, {group: dead[group] for group in dead if group not in found.whole})


def _other_whole_layers(model: nn.Module, found: Findings) -> Iterator[Whole]:
    """List the layers that can lose nothing, and after which no group is named."""
    free = {s.tensor for group in found.groups if group not in found.whole for s in group.spans}
    named = {group.name for group in found.whole}
    reasons = {(s.tensor, s.axis): why for group, why in found.whole.items() for s in group.spans}
    known = matrices(model)
    for name, weight in model.named_parameters():
        if weight not in known or name in free or layer_of(name) in named:
            continue
        matrix = known[weight]
        is_stack = matrix.kind is Kind.OTHER and weight.ndim == 3
        axis = 1 if is_stack else matrix.output_axis
        if name not in found.pinned:
            reason = "the example does not reach it"
        elif matrix.computation:
            reason = f"its weight is computed, until you call {matrix.computation.value}"
        else:
            reason = reasons.get((name, axis), found.pinned[name])
        yield Whole(layer_of(name), weight.shape[axis], reason)


def _warn_of_doubts(whole: dict[ChannelGroup, str]) -> None:
    doubts = NOT_UNDERSTOOD, UNREACHED, UNFED, WHEN_NARROWER
    lines = [
        f"\n  {group.name}: {reason}"
        for group, reason in whole.items()
        if any(doubt in reason for doubt in doubts)
    ]
    if lines:
        warnings.warn(f"shrink left these channels whole:{''.join(lines)}", stacklevel=3)


def _warn_of_faint_channels(weights: Tensors, groups: list[ChannelGroup], dead: Cuts) -> None:
    """Warn if a tenth of the channels are nearly dead, and fewer than that are dead."""
    faint = sum(count_faint(weights, group) for group in groups)
    total = sum(group.width for group in groups)
    if faint > max(total / 10, sum(map(len, dead.values()))):
        warnings.warn(
            f"shrink kept {faint} of {total} channels whose weights are nearly, but not exactly, "
            "zero, as in a moving average of a model that was trained by channel. To remove them, "
            "first call wf.prune(model, level, by=wf.channels(model, example)).",
            stacklevel=3,
        )
