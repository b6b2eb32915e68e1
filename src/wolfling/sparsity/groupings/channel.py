"""Channels. They leave for good, a few at a time, and are zeroed after every update.

An optimizer may not know its tensors' names, so its `Channels` calls each one `"group:index"`.
"""

import json
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from wolfling.engine import shards, stored
from wolfling.engine.bucket import Mask
from wolfling.engine.entry import StepTensors
from wolfling.engine.plan import Plan
from wolfling.engine.topk import largest
from wolfling.model.channels import ChannelGroup, Channels, Span, kept_indices
from wolfling.sparsity.config import Sparsity
from wolfling.sparsity.coverage import Coverage
from wolfling.sparsity.keys import REMOVED, Group
from wolfling.sparsity.schedule import channel_share_at
from wolfling.sparsity.sparsifier import Sparsifier


def by_index(
    channels: Channels,
    groups: list[Group],
    coverage: Coverage,
    spared: set[Tensor],
    min_size: int,
) -> Channels:
    """Restate the channels by index, without the groups that a frozen or spared tensor holds.

    Channels that were found on another copy of the model are matched by name.
    """
    params = [param for group in groups for param in group["params"]]
    key_of = dict(zip(params, _keys(len(group["params"]) for group in groups), strict=True))
    tensors = channels.parameters
    if key_of.keys().isdisjoint(tensors.values()):
        if coverage.named.keys().isdisjoint(channels.shapes):
            raise ValueError(
                "Sparsity's channels are of another model than the optimizer's parameters: call "
                "wf.channels on this one, or give the optimizer the model"
            )
        tensors = coverage.named
    shared = {name: shape for name, shape in channels.shapes.items() if name in tensors}
    replace(channels, shapes=shared).check(tensors)

    trained = {name: key_of[p] for name, p in tensors.items() if p in key_of and p.requires_grad}
    spared_names = {name for name, param in tensors.items() if param in spared}

    def is_zeroed(span: Span, tensor: Tensor) -> bool:
        return span.reads or (span.is_matrix(tensor) and not coverage.is_misshapen(tensor))

    kept = []
    for group in channels.covered(spared_names, min_size):
        if all(span.tensor in trained for span in group.spans if span.reads):
            spans = [
                span._replace(tensor=trained[span.tensor])
                for span in group.spans
                if span.tensor in trained and is_zeroed(span, tensors[span.tensor])
            ]
            kept.append(replace(group, spans=tuple(spans)))
    used = {span.tensor for group in kept for span in group.spans}
    shapes = {key: tuple(tensors[name].shape) for name, key in trained.items() if key in used}
    return Channels(tuple(kept), (), shapes)


def _keys(sizes: Iterable[int]) -> list[str]:
    """Name the tensors of parameter groups of these sizes, from first to last."""
    return [f"{number}:{index}" for number, size in enumerate(sizes) for index in range(size)]


def removed_in(text: str, channels: Channels) -> list[list[int]]:
    """Return the channels that have gone, from the text that a parameter group holds."""
    try:
        removed = json.loads(text or "null") or [[] for _ in channels]
        for group, gone in zip(channels, removed, strict=True):
            if len(gone) >= group.width or not set(gone) <= set(range(group.width)):
                raise ValueError
    except (TypeError, ValueError):
        raise ValueError(f"{REMOVED} does not list channels of this Sparsity") from None
    return removed


class ChannelRemoval(Sparsifier):
    """Chooses the channels that go before each update, and zeroes all that have gone after it."""

    def __init__(self, sparsity: Sparsity, channels: Channels) -> None:
        super().__init__(sparsity)
        self.channels = channels
        self._final_counts = [group.width - group.kept(sparsity.level) for group in channels]
        self._masks: list[tuple[int, Tensor]] | None = None
        self._take("")

    def before_update(self, plan: Plan, tensors: StepTensors, is_reloaded: bool) -> None:
        # Reloaded weights have dead channels of their own, which score 0 and so go first.
        if (text := "" if is_reloaded else self.groups[0].get(REMOVED, "")) != self._text:
            self._take(text)
        share = channel_share_at(self.step, self.sparsity.total_steps) if self.moves else 0
        counts = [round(share * count) for count in self._final_counts]
        if all(len(gone) >= count for gone, count in zip(self._removed, counts, strict=True)):
            return
        positions, removed = _positions(plan), []
        for group, gone, count in zip(self.channels, self._removed, counts, strict=True):
            if len(gone) < count:
                scores = _scores(group, plan, tensors, positions).numpy()
                scores[gone] = -np.inf
                gone = np.flatnonzero(~largest(scores, group.width - count)).tolist()
            removed.append(gone)
        self._take(json.dumps(removed))

    def after_update(self, plan: Plan, tensors: StepTensors, members: Mask, moves: Mask) -> None:
        if self.moves:
            if self._masks is None:
                self._masks = self._make_masks(plan)
            for position, mask in self._masks:
                local = shards.local(plan.params[position])
                local.mul_(mask.to(local))
        for group in self.groups:
            group[REMOVED] = self._text
        self.count_step()

    def _take(self, text: str) -> None:
        self._text, self._removed = text, removed_in(text, self.channels)
        self._masks = None

    def _make_masks(self, plan: Plan) -> list[tuple[int, Tensor]]:
        positions, masks = _positions(plan), []
        pairs = zip(self.channels, self._removed, strict=True)
        removed = {group: torch.tensor(gone) for group, gone in pairs if gone}
        for (key, axis), kept in kept_indices(removed, self.channels.shapes).items():
            param = plan.params[positions[key]]
            mask = kept.view(-1, *[1] * (param.ndim - axis - 1)).to(param.device, param.dtype)
            if shards.is_sharded(param):
                mask = shards.part_of(mask.expand(param.shape), param)
            masks.append((positions[key], mask))
        return masks


def _positions(plan: Plan) -> dict[str, int]:
    return {key: position for position, key in enumerate(_keys(plan.sizes))}


def _scores(
    group: ChannelGroup, plan: Plan, tensors: StepTensors, positions: dict[str, int]
) -> Tensor:
    """Score a group's channels, with the second moments of the rules that keep one."""
    weights, moments = {}, {}
    for key in dict.fromkeys(span.tensor for span in group.spans):
        weights[key] = shards.gather(plan.params[positions[key]])
        slot = plan.groups[int(key.partition(":")[0])].spec.rule.second_moment
        if slot and slot in (state := tensors.states[positions[key]] or {}):
            moments[key] = shards.gather(stored.read(state, slot, torch.float32, is_square=True))
    return group.scores(weights, moments)
