"""Which channels are dead, and which are nearly so."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wolfling.model.channels import ChannelGroup, Tensors
from wolfling.model.matrices import matrices
from wolfling.model.tensors import named_tensors

_FAINT = 1e-4
"""A score over its group's best, if a channel's makers and readers are a tenth of the size."""


def weights_of(model: nn.Module, groups: Sequence[ChannelGroup]) -> dict[str, Tensor]:
    """Return the matrices and kernels that make and read these groups, by name."""
    tensors, known = named_tensors(model), matrices(model)
    spans = (span for group in groups for span in group.spans)
    return {s.tensor: tensors[s.tensor] for s in spans if s.reads or tensors[s.tensor] in known}


def dead_channels(weights: Tensors, groups: Sequence[ChannelGroup]) -> dict[ChannelGroup, Tensor]:
    """Find the channels that nothing reads, or that only dead channels read."""
    nonzero = {name: weight != 0 for name, weight in weights.items()}
    waiting = {group: _waiting_channels(group, nonzero) for group in groups}
    dead: dict[ChannelGroup, Tensor] = {}
    is_growing = True
    while is_growing:
        is_growing = False
        for group in reversed(groups):
            is_alive = _any_in(group.readers(nonzero)) | waiting[group]
            unread = (~is_alive).nonzero()[:, 0][: group.width - 1]
            if len(unread) > len(dead.get(group, ())):
                group.zero(nonzero, unread)
                dead[group], is_growing = unread, True
    return {group: dead[group] for group in groups if group in dead}


def count_faint(weights: Tensors, group: ChannelGroup) -> int:
    """Count the channels whose weights are tiny beside the others', but not zero."""
    scores = group.scores(weights)
    return int(((scores > 0) & (scores < _FAINT * scores.max())).sum())


def _waiting_channels(group: ChannelGroup, nonzero: Tensors) -> Tensor:
    """Mark the channels that are made for readers which still are all zeros, as in a new LoRA.

    Pruning leaves each group a channel, so those readers were not pruned: they have yet to learn.
    """
    if _any_in(group.readers(nonzero)).any():
        return torch.zeros(group.width, dtype=torch.bool)
    return _any_in([part for _, part in group.matrices(nonzero)])


def _any_in(parts: Sequence[Tensor]) -> Tensor:
    """Tell for each channel whether any of these parts has a true entry there."""
    return torch.stack([part.flatten(1).any(1).cpu() for part in parts]).any(0)
