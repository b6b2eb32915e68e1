"""Run a model with labels on its weights, and gather the channels into groups."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from wolfling.compress.structured import rules
from wolfling.compress.structured.labels import INDEXED, LAST_ONE, Ids, Labels
from wolfling.compress.structured.probes import Probe
from wolfling.compress.structured.unseen import Unseen
from wolfling.model.channels import ChannelGroup, Span, layer_of
from wolfling.model.copies import working_copy
from wolfling.model.examples import tensors_in
from wolfling.model.layers import Kind, kind_of
from wolfling.model.operations import Operation, unfused
from wolfling.model.tensors import named_tensors, stored_tensors


@dataclass
class Findings:
    """What tracing found.

    Attributes:
        groups: The groups that may lose channels, in the order in which the model uses them.
        whole: The other groups, each with the reason.
        pinned: For each weight that the examples reach, a reason that one of its axes has to stay.
    """

    groups: list[ChannelGroup]
    whole: dict[ChannelGroup, str]
    pinned: dict[str, str]


class _Candidate(NamedTuple):
    """A group, whether a layer makes it, and why it is pinned if it is."""

    group: ChannelGroup
    is_made: bool
    reason: str


def trace_groups(model: nn.Module, probes: Sequence[Probe]) -> Findings:
    """Find the groups that the model's operations allow to shrink, and those that they do not."""
    model = working_copy(model)
    labels, turns = _trace(model, probes)
    candidates = list(_gather(labels))
    unfed = [
        group
        for group, is_made, reason in candidates
        if not is_made and not reason and all(span.reads for span in group.spans)
    ]
    unseen = Unseen(model, turns, unfed)
    found = Findings([], {}, {name: _first_reason(labels, name) for name in turns})
    for group, is_made, reason in candidates:
        reason = reason or unseen.reason_to_keep(group)
        if not reason:
            found.groups.append(group)
        elif is_made or rules.NOT_UNDERSTOOD in reason:
            found.whole[group] = reason
    found.groups.sort(key=lambda group: min(turns.get(span.tensor, 0) for span in group.spans))
    return found


def _trace(model: nn.Module, probes: Sequence[Probe]) -> tuple[Labels, dict[str, int]]:
    """Return the labels after all the probes, and the order in which the examples use weights."""
    stored = set(map(id, stored_tensors(model).values()))
    weights: dict[str, Tensor] = {
        name: tensor
        for name, tensor in named_tensors(model).items()
        if id(tensor) in stored and tensor.is_floating_point() and tensor.layout == torch.strided
    }
    labels, names = Labels(weights), {id(weight): name for name, weight in weights.items()}
    for layer in model.modules():
        for weight in layer.parameters() if kind_of(layer) is Kind.ATTENTION else ():
            labels.pin(labels.axes(weight), "MultiheadAttention cannot be narrowed")
    turns: dict[str, int] = {}

    def observe(op: Operation) -> None:
        # A variation may stray where the user's inputs never go, so it vouches for no layer.
        for tensor in () if probe.is_variation else tensors_in(op.args):
            if name := names.get(id(tensor)):
                turns.setdefault(name, len(turns))
        rules.apply(labels, op)

    for probe in probes:
        with unfused():
            outputs = probe.run(model, observe)
        for tensor in outputs:
            labels.pin(labels.axes(tensor), f"they are outputs{probe.condition}")
    return labels, turns


def _first_reason(labels: Labels, weight: str) -> str:
    """Return a reason for which one of a weight's axes is pinned, the longest if it has one."""
    axes = sorted(labels.own[weight], key=len, reverse=True)
    reasons = (why for ids in axes if len(ids) > 1 for why in labels.reasons(labels.find(ids)))
    return next(filter(None, reasons), "no layer reads its outputs")


def _gather(labels: Labels) -> Iterator[_Candidate]:
    """Yield each group that a layer makes or reads."""
    axes = {(name, i): ids for name, own in labels.own.items() for i, ids in enumerate(own)}
    channels = labels.find(np.arange(len(labels.reads)))
    sliced = labels.find(np.concatenate([np.zeros(0, np.intp), *labels.sliced]))
    kinds = _kinds(labels, axes, channels)
    in_use = np.isin(kinds, kinds[labels.reads | labels.writes])
    axes_of_kind = defaultdict(list)
    for key, ids in axes.items():
        for kind in dict.fromkeys(kinds[ids[in_use[ids]]].tolist()):
            axes_of_kind[kind].append(key)
    for kind, keys in axes_of_kind.items():
        members = np.unique(channels[kinds == kind])
        reason, spans, makers = labels.reasons(members[:1])[0], [], []
        for name, axis in keys:
            ids = axes[name, axis]
            if labels.writes[ids[kinds[ids] == kind]].any():
                makers.append(name)
            numbers = np.where(kinds[ids] == kind, np.searchsorted(members, channels[ids]), -1)
            if (runs := _runs(numbers, len(members))) is None:
                reason = reason or f"they lie in another order in {name}"
            for start, block in runs or ():
                reads = bool(labels.reads[ids[start : start + block * len(members)]].any())
                spans.append(Span(name, axis, start, block, reads))
        # The bounds of a slice can follow a number of heads, which narrowing keeps true.
        if np.isin(members, sliced).any() and any(span.block == 1 for span in spans):
            reason = reason or INDEXED
        if not any(span.reads for span in spans):
            reason = reason or "nothing reads them"
        if len(members) == 1:
            reason = reason or LAST_ONE
        name = layer_of(makers[0] if makers else keys[0][0])
        yield _Candidate(ChannelGroup(name, len(members), tuple(spans)), bool(makers), reason)


def _kinds(labels: Labels, axes: Mapping[tuple[str, int], Ids], channels: Ids) -> Ids:
    """Number the labels so that channels which lie in the same axes, as often, share a number."""
    keys = np.random.default_rng(0).integers(2**62, size=(len(axes), 2))
    sums = np.zeros(len(channels), np.int64)
    for key, ids in zip(keys, axes.values(), strict=True):
        np.add.at(sums, channels[ids], key[labels.reads[ids].astype(int)])
    is_pinned = np.array([bool(reason) for reason in labels.reasons(channels)], bool)
    return np.unique(sums[channels] + is_pinned, return_inverse=True)[1]


def _runs(numbers: Ids, width: int) -> list[tuple[int, int]] | None:
    """Describe the channels' numbers along an axis as starts and blocks, if they run in order."""
    runs, end = [], 0
    for start in np.flatnonzero(numbers >= 0).tolist():
        if start >= end:
            block = int(np.argmax(np.append(numbers[start:], -1) != 0))
            end = start + block * width
            if not block or not np.array_equal(numbers[start:end], np.arange(width).repeat(block)):
                return None
            runs.append((start, block))
    return runs
