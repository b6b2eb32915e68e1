"""Run a model with labels on its weights, and gather the channels into groups."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from wolfling.compress.coverage import named_tensors, stored_tensors
from wolfling.compress.structured import rules
from wolfling.compress.structured.labels import Ids, Labels
from wolfling.model.channels import ChannelGroup, Span, Whole, layer_of
from wolfling.model.copies import working_copy
from wolfling.model.examples import Example, call, probing, tensors_in
from wolfling.model.operations import Operation, unfused, watching

UNREACHED = "which the example does not reach, may read them"


def trace_groups(model: nn.Module, example: Example) -> tuple[list[ChannelGroup], list[Whole]]:
    """Return the groups that the model's operations allow to shrink, and those that they do not."""
    model = working_copy(model)
    stored = set(map(id, stored_tensors(model).values()))
    weights = {
        name: tensor
        for name, tensor in named_tensors(model).items()
        if id(tensor) in stored and tensor.is_floating_point() and tensor.layout == torch.strided
    }
    labels, names = Labels(weights), {id(weight): name for name, weight in weights.items()}
    turns: dict[str, int] = {}  # The order in which the weights are first used.
    for layer in model.modules():
        for weight in layer.parameters() if isinstance(layer, nn.MultiheadAttention) else ():
            labels.pin(labels.axes(weight), "MultiheadAttention cannot be narrowed")

    def observe(op: Operation) -> None:
        for name in filter(None, map(names.get, map(id, tensors_in(op.args)))):
            turns.setdefault(name, len(turns))
        rules.apply(labels, op)

    def trace(training: bool) -> None:
        with probing(model, training), unfused(), watching(observe):
            outputs = call(model, example)
        for tensor in tensors_in(outputs):
            labels.pin(labels.axes(tensor), "they are outputs")

    trace(training=False)
    with suppress(Exception):  # In training, the model may need more than the example.
        trace(training=True)
    unreached = {
        size: name
        for name, weight in weights.items()
        if name not in turns and isinstance(weight, nn.Parameter)
        for size in weight.shape[:2]
    }
    groups, whole = [], []
    for group, is_made, reason in _gather(labels):
        sizes = [weights[span.tensor].shape[span.axis] for span in group.spans if span.reads]
        if not reason and not sizes:
            reason = "nothing reads them"
        if not reason and (rival := next(filter(None, map(unreached.get, sizes)), None)):
            reason = f"{layer_of(rival)}, {UNREACHED}"
        if not reason:
            groups.append(group)
        elif is_made or rules.NOT_UNDERSTOOD in reason:
            whole.append(Whole(group.name, group.width, reason))
    groups.sort(key=lambda group: min(turns.get(span.tensor, 0) for span in group.spans))
    return groups, whole


def _gather(labels: Labels) -> Iterator[tuple[ChannelGroup, bool, str]]:
    """Yield each group, whether a layer makes it, and why it is pinned if it is."""
    axes = {(name, i): ids for name, own in labels.own.items() for i, ids in enumerate(own)}
    channels = labels.find(np.arange(len(labels.reads)))
    kinds = _kinds(labels, axes, channels)
    in_use = np.isin(kinds, kinds[labels.reads | labels.writes])
    places = defaultdict(list)
    for place, ids in axes.items():
        for kind in dict.fromkeys(kinds[ids[in_use[ids]]].tolist()):
            places[kind].append(place)
    for kind, found in places.items():
        members = np.unique(channels[kinds == kind])
        reason, spans, makers = labels.reasons(members[:1])[0], [], []
        for name, axis in found:
            ids = axes[name, axis]
            if labels.writes[ids[kinds[ids] == kind]].any():
                makers.append(name)
            numbers = np.where(kinds[ids] == kind, np.searchsorted(members, channels[ids]), -1)
            if (runs := _runs(numbers, len(members))) is None:
                reason = reason or f"they lie in another order in {name}"
            for start, block in runs or ():
                reads = bool(labels.reads[ids[start : start + block * len(members)]].any())
                spans.append(Span(name, axis, start, block, reads))
        name = layer_of(makers[0] if makers else found[0][0])
        yield ChannelGroup(name, len(members), tuple(spans)), bool(makers), reason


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
