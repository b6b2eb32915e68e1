"""`Sparsity(by=channels)`: channels leave a few at a time, and are zeroed after every step.

An optimizer knows its tensors by place, so its `Channels` calls each one `"group:index"`.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from wolfling.engine import shards, stored
from wolfling.engine.entry import Settings
from wolfling.model.channels import Channels, Tensors, kept_indices
from wolfling.optim.options import Group

REMOVED = "sparsity_removed"
"""A group's key for the channels that have gone: JSON with a list for each group of channels."""


def cubic_ramp(progress: float) -> float:
    """Rise from 0 to 1 as `progress` does, fast at first (Zhu and Gupta 2017), and stay there."""
    return 1 - (1 - min(1, progress)) ** 3


def share_at(step: int, total_steps: int) -> float:
    """Rise along a cubic from 0 to 1, which is reached at the middle of the run."""
    return cubic_ramp(2 * step / total_steps) if total_steps else 1


def by_place(groups: list[Group]) -> dict[str, Tensor]:
    return {
        f"{number}:{index}": param
        for number, group in enumerate(groups)
        for index, param in enumerate(group["params"])
    }


def placed(
    channels: Channels, groups: list[Group], named: Tensors, spared: set[Tensor], min_size: int
) -> Channels:
    """Restate the channels by place, without the groups that a frozen or spared tensor holds.

    Args:
        named: The parameters by name, for channels that were found on another copy of the model.
    """
    places = {param: place for place, param in by_place(groups).items()}
    tensors = channels.parameters
    if places.keys().isdisjoint(tensors.values()):
        if named.keys().isdisjoint(channels.shapes):
            raise ValueError(
                "Sparsity's channels are of another model than the optimizer's parameters: call "
                "wf.channels on this one, or give the optimizer named_parameters()"
            )
        tensors = named
    shared = {name: shape for name, shape in channels.shapes.items() if name in tensors}
    replace(channels, shapes=shared).check(tensors)
    trained = {name: places[p] for name, p in tensors.items() if p in places and p.requires_grad}
    kept = [
        replace(
            group,
            spans=tuple(
                span._replace(tensor=trained[span.tensor])
                for span in group.spans
                if span.tensor in trained and span.is_matrix(tensors[span.tensor])
            ),
        )
        for group in channels.covered({n for n, p in tensors.items() if p in spared}, min_size)
        if all(span.tensor in trained for span in group.spans if span.reads)
    ]
    used = {span.tensor for group in kept for span in group.spans}
    shapes = {place: tuple(tensors[n].shape) for n, place in trained.items() if place in used}
    return Channels(tuple(kept), (), shapes)


def removed_in(group: Group, channels: Channels) -> list[list[int]]:
    """Return the channels that have gone, as a parameter group records them."""
    try:
        removed = json.loads(group.get(REMOVED) or "null") or [[] for _ in channels]
        for own, gone in zip(channels, removed, strict=True):
            if len(gone) >= own.width or not set(gone) <= set(range(own.width)):
                raise ValueError
    except (TypeError, ValueError):
        raise ValueError(f"{REMOVED} does not list channels of this Sparsity") from None
    return removed


class Removal:
    """Carries out one `Sparsity`. `choose` changes nothing, so a refused step leaves no trace."""

    def __init__(self, channels: Channels, level: float, total_steps: int) -> None:
        self.channels, self.total_steps = channels, total_steps
        self.counts = [group.width - group.kept(level) for group in channels]
        self.step, self.moves = 0, False
        self._text: str | None = None
        self._removed: list[list[int]] = []
        self._masks: list[tuple[str, Tensor]] | None = None

    def choose(
        self, own: Group, groups: list[Group], settings: list[Settings], state: Mapping[Tensor, Any]
    ) -> None:
        """Add the channels that go in this step to those that `own` records."""
        if own.get(REMOVED, "") != self._text:
            self._text, self._removed = own.get(REMOVED, ""), removed_in(own, self.channels)
            self._masks = None
        share = share_at(self.step, self.total_steps) if self.moves else 0
        pairs = zip(self.counts, self._removed, strict=True)
        due = [round(share * count) - len(gone) for count, gone in pairs]
        if max(due) <= 0:
            return
        params = by_place(groups)
        removed = list(self._removed)
        for number, group in enumerate(self.channels):
            if due[number] > 0:
                own_params = {span.tensor: params[span.tensor] for span in group.spans}
                weights = {place: shards.gather(param) for place, param in own_params.items()}
                moments = _second_moments(own_params, settings, state)
                scores = group.scores(weights, moments)
                scores[removed[number]] = torch.inf
                weakest = scores.argsort(stable=True)[: due[number]]
                removed[number] = sorted(removed[number] + weakest.tolist())
        self._text, self._removed, self._masks = json.dumps(removed), removed, None

    def finish(self, own: list[Group], groups: list[Group]) -> None:
        """Zero the channels that have gone, and record them."""
        if not self.moves:
            return
        params = by_place(groups)
        if self._masks is None:
            self._masks = self._make_masks(params)
        for place, mask in self._masks:
            local = shards.local(params[place])
            local.mul_(mask.to(local))
        for group in own:
            group[REMOVED] = self._text

    def _make_masks(self, params: Tensors) -> list[tuple[str, Tensor]]:
        masks = []
        pairs = zip(self.channels, self._removed, strict=True)
        removal = {group: torch.tensor(gone) for group, gone in pairs if gone}
        for (place, axis), kept in kept_indices(removal, self.channels.shapes).items():
            param = params[place]
            mask = kept.view(-1, *[1] * (param.ndim - axis - 1)).to(param.device, param.dtype)
            if shards.is_sharded(param):
                mask = shards.part_of(mask.expand(param.shape), param)
            masks.append((place, mask))
        return masks


def _second_moments(
    params: Tensors, settings: list[Settings], state: Mapping[Tensor, Any]
) -> dict[str, Tensor]:
    """Return each weight's running sum of squared gradients, where its rule keeps one."""
    moments = {}
    for place, param in params.items():
        slot = settings[int(place.partition(":")[0])].spec.rule.second_moment
        if slot and slot in (own := state.get(param, {})):
            moments[place] = shards.gather(stored.read(own, slot, torch.float32, is_square=True))
    return moments
