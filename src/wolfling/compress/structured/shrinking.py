"""`channels` and `shrink`."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from wolfling.compress.coverage import check_model, named_tensors
from wolfling.compress.structured.checking import WHEN_NARROWER, failures, narrowed
from wolfling.compress.structured.grouping import UNREACHED, trace_groups
from wolfling.compress.structured.rules import NOT_UNDERSTOOD
from wolfling.model.channels import ChannelGroup, Channels, Whole
from wolfling.model.copies import Model
from wolfling.model.examples import Example


def channels(model: nn.Module, example: Example) -> Channels:
    """Find the groups of channels that must be removed together.

    A channel is one output of a layer, with everything that it is tied to through residual sums,
    concatenations, depthwise layers, BatchNorm, gates and flattening. An attention head counts as
    one channel. The model is traced on the example, and each group is then checked by narrowing
    a copy. Channels that are outputs, that a norm or softmax mixes, or that reach an operation
    which is not understood stay whole, and the result says why.

    Args:
        model: Any module. It is left as it is.
        example: An input: a tensor, a tuple of arguments or a dict of keyword arguments.

    Returns:
        The groups, for `by=` in `Sparsity`, `prune` and `sparse_groups`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        >>> wf.channels(model, torch.randn(1, 20))
        Groups of channels that can be removed: 1
          0     64  read by 2
        Groups that stay whole: 1
          2     10  they are outputs
    """
    check_model(model)
    groups, whole = trace_groups(model, example)
    trial = {group: torch.arange(0, group.width, 3) for group in groups}
    failed = failures(model, example, trial, are_dead=False)
    groups = [group for group in groups if group not in failed]
    whole += [Whole(group.name, group.width, reason) for group, reason in failed.items()]
    tensors = named_tensors(model)
    shapes = {s.tensor: tuple(tensors[s.tensor].shape) for group in groups for s in group.spans}
    return Channels(tuple(groups), tuple(whole), shapes, dict(model.named_parameters()))


def shrink(model: Model, example: Example) -> Model:
    """Return a copy of the model without its dead channels, made of ordinary narrower layers.

    A channel is dead when every layer that reads it has zeros there, as after training with
    `Sparsity(by=channels(...))` or after `prune(by="filter")`. The copy computes the same
    function, which is checked on the example. It can be trained further, with a new optimizer,
    and exported like any other model. Each group keeps at least one channel.

    Args:
        model: Any module. It is left as it is.
        example: An input: a tensor, a tuple of arguments or a dict of keyword arguments.

    Warns:
        UserWarning: Some channels stay because the model's use of them is not understood.

    Examples:
        >>> model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        >>> pruned = wf.prune(model, 0.75, by="filter")
        >>> wf.shrink(pruned, torch.randn(1, 20))[0]
        Linear(in_features=20, out_features=16, bias=True)
    """
    check_model(model)
    groups, whole = trace_groups(model, example)
    dead = _dead_channels(model, groups)
    failed = failures(model, example, dead, are_dead=True)
    whole += [Whole(group.name, group.width, reason) for group, reason in failed.items()]
    _warn(whole)
    return narrowed(model, {group: dead[group] for group in dead if group not in failed})


def _dead_channels(model: nn.Module, groups: list[ChannelGroup]) -> dict[ChannelGroup, Tensor]:
    """Find the channels that nothing reads, or that only dead channels read."""
    read = {span.tensor for group in groups for span in group.spans if span.reads}
    tensors = {name: tensor != 0 for name, tensor in named_tensors(model).items() if name in read}
    dead: dict[ChannelGroup, Tensor] = {}
    is_growing = True
    while is_growing:
        is_growing = False
        for group in reversed(groups):
            readers = (part for span, part in group.matrices(tensors) if span.reads)
            is_read = torch.stack([part.flatten(1).any(1).cpu() for part in readers]).any(0)
            unread = (~is_read).nonzero()[:, 0][: group.width - 1]
            if len(unread) > len(dead.get(group, ())):
                group.zero(tensors, unread)
                dead[group], is_growing = unread, True
    return {group: dead[group] for group in groups if group in dead}


def _warn(whole: Iterable[Whole]) -> None:
    doubts = NOT_UNDERSTOOD, UNREACHED, WHEN_NARROWER
    lines = [f"\n  {name}: {why}" for name, _, why in whole if any(d in why for d in doubts)]
    if lines:
        warnings.warn(f"shrink left these channels whole:{''.join(lines)}", stacklevel=3)
