"""Decides which back end steps each tensor, and follows the tensors as they change.

Checking a tensor costs tens of microseconds. After that, a step only confirms that it is as it was.
One that is not is checked again by itself, and a gradient may come and go at no cost.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wolfling.engine import backends, shards, strides
from wolfling.engine.bucket import Arguments, Bucket, Mask, Outputs, form_of, merge
from wolfling.engine.entry import Entry, RefusedError, Settings, StepTensors, check_gradient
from wolfling.engine.state import COUNTER_HEADROOM
from wolfling.methods.base import Stage
from wolfling.methods.spec import StepSpec

_GRAD = attrgetter("grad")
_NONE: Arguments = {}


class Plan:
    """The step of some groups. A position counts their parameters from first to last.

    Attributes:
        entries: By position, the tensors that have been checked.
        unfitted: Those of them whose method has yet to be fitted.
        version: Goes up whenever `entries` changes.
    """

    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.groups: list[Settings] = []
        self.sizes: list[int] = []
        self.entries: dict[int, Entry] = {}
        self.unfitted: dict[int, Entry] = {}
        self.buckets: dict[Hashable, Bucket] = {}
        self.version, self._steps = 0, 0
        self._owners: list[tuple[Settings, bool]] = []  # Each tensor's group, and if it is exempt.
        self._keys: dict[int, Any] = {}
        self._waiting: set[int] = set()
        self._staged: set[int] = set()
        self._sharded: dict[Hashable, list[int]] | None = None

    def is_for(self, groups: list[Settings], lists: list[list[Tensor]]) -> bool:
        """Tell whether these are still its groups, and these their parameters."""
        return (
            groups == self.groups
            and list(map(len, lists)) == self.sizes
            and all(map(is_, chain.from_iterable(lists), self.params))
        )

    def regroup(self, groups: list[Settings], lists: list[list[Tensor]]) -> None:
        """Take other groups, keeping the entries whose position and settings are the same."""
        params, sizes = list(chain.from_iterable(lists)), list(map(len, lists))
        owners = []
        for group, size in zip(groups, sizes, strict=True):
            kinds = (group, False), (group, True)
            owners += [kinds[index in group.exempt] for index in range(size)]
        kept = {
            p: entry
            for p, entry in self.entries.items()
            if p < len(params) and entry.param is params[p] and self._owners[p] == owners[p]
        }
        self.groups = []  # Until all is in order.
        self.params, self.sizes, self._owners = params, sizes, owners
        self._waiting = set(range(len(params))) - kept.keys()
        self._rebuild(self._keep(kept) | (self.buckets.keys() - self._keys.values()))
        self.groups = groups

    def bind(self, state: MutableMapping[Tensor, Any]) -> StepTensors:
        """Gather and check all that the next step reads. Only state is created or converted."""
        params = self.params
        tensors = StepTensors(params, list(map(_GRAD, params)), list(map(state.get, params)))
        for position in self._staged:
            self._stage_gradient(self.entries[position], tensors)
        changed = [e.position for bucket in self.buckets.values() for e in bucket.bind(tensors)]
        if self._waiting:
            changed += [p for p in self._waiting if self._is_stepped(p, tensors)]
        self._steps += 1
        if self._steps % (COUNTER_HEADROOM // 2) == 0:  # A counter may need widening.
            changed = list({*changed, *self.entries})
        if changed:
            try:
                self._examine(sorted(changed), tensors, state)
            except BaseException:
                self.groups, self.entries = [], {}  # The next step starts afresh.
                raise
        return tensors

    def run(
        self,
        phase: Stage,
        tensors: StepTensors,
        among: Mask | None = None,
        arguments: Arguments = _NONE,
    ) -> Outputs:
        """Run a phase at the positions that `among` marks, or else where there is a gradient."""
        outputs: Outputs = {}
        for bucket in self.buckets.values():
            if len(bucket.entries) == len(self.params):  # Its places are the positions.
                is_idle = among is not None and not np.count_nonzero(among)
                return {} if is_idle else bucket.run(phase, tensors, among, arguments)
            chosen = None if among is None else among[bucket.positions]
            if chosen is not None and not np.count_nonzero(chosen):
                continue
            if found := bucket.run(phase, tensors, chosen, arguments):
                merge(outputs, found, bucket.positions, len(self.params))
        return outputs

    def add_over_shards(self, output: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn each shard's output into its whole tensor's, in one exchange for each placement."""
        for positions in self.sharded().values():
            like = self.params[positions[0]]
            parts = torch.from_numpy(output[positions]).to(like.device)
            output[positions] = shards.total(parts, like).cpu().numpy()
        return output

    def sharded(self) -> Mapping[Hashable, list[int]]:
        """Return the positions of the sharded entries, by placement."""
        if self._sharded is None:
            self._sharded = defaultdict(list)
            for position in sorted(p for p, entry in self.entries.items() if entry.is_sharded):
                self._sharded[shards.placement(self.params[position])].append(position)
        return self._sharded

    def rebind(self, entries: list[Entry], tensors: StepTensors) -> None:
        """Accept that the step itself has changed the marks or codes of these entries."""
        for entry in entries:
            entry.trust(tensors.states[entry.position])
        self._rebuild({self._keys[entry.position] for entry in entries}, tensors)

    def _spec(self, position: int) -> StepSpec:
        settings, is_exempt = self._owners[position]
        spec = settings.spec.for_tensor(strides.real(self.params[position]))
        return spec.free if is_exempt else spec

    def _is_stepped(self, position: int, tensors: StepTensors) -> bool:
        if tensors.grads[position] is not None:
            return True
        spec = self._owners[position][0].spec
        if spec.averages and tensors.states[position]:
            return True
        is_trained = spec.method.stages and tensors.params[position].requires_grad
        return bool(is_trained and self._spec(position).method.stages)

    def _examine(
        self, positions: list[int], tensors: StepTensors, state: MutableMapping[Tensor, Any]
    ) -> None:
        """Check these tensors, complete their state, and give each to a back end."""
        stepped, changed = [p for p in positions if self._is_stepped(p, tensors)], set(positions)
        self._waiting = (self._waiting | changed).difference(stepped)
        keys = self._keep({p: entry for p, entry in self.entries.items() if p not in changed})
        with torch.inference_mode(False), torch.no_grad():
            for first, *others in self._alike(stepped, tensors):
                entry = self._admit(first, tensors, state)
                if others and first not in self._staged and entry.can_have_twins:
                    entries = list(entry.twins(others, tensors, state))
                    self._keys |= dict.fromkeys(others, self._keys[first])
                else:
                    entries = [self._admit(position, tensors, state) for position in others]
                found = dict(zip((first, *others), (entry, *entries), strict=True))
                self.entries |= found
                if entry.step.spec.method.needs_fit(tensors.states[first], entry.step.dtype):
                    self.unfitted |= found
        self._rebuild(keys.union(map(self._keys.get, stepped)), tensors)

    def _alike(self, positions: list[int], tensors: StepTensors) -> Iterable[list[int]]:
        """Gather the new tensors of each form, which one check can serve."""
        lists: dict[Hashable, list[int]] = defaultdict(list)
        for p in positions:
            forms = form_of(tensors.params[p]), form_of(tensors.grads[p])
            lists[p if tensors.states[p] else (self._owners[p], forms)].append(p)
        return lists.values()

    def _admit(
        self, position: int, tensors: StepTensors, state: MutableMapping[Tensor, Any]
    ) -> Entry:
        entry = Entry(position, tensors, self._owners[position][0], self._spec(position))
        held = tensors.states[entry.position] = state[entry.param]
        entry.conform(held)
        backend = backends.choose(entry, tensors)
        if backend.needs_weights_layout and self._stage_gradient(entry, tensors):
            self._staged.add(entry.position)
        self._keys[entry.position] = backend, backend.key(entry, tensors)
        return entry

    def _keep(self, entries: dict[int, Entry]) -> set[Any]:
        """Go on with these entries alone, and return the keys of the buckets that others leave."""
        left = {key for position, key in self._keys.items() if position not in entries}
        self.entries = entries
        self.unfitted = {p: entry for p, entry in self.unfitted.items() if p in entries}
        self._keys = {p: key for p, key in self._keys.items() if p in entries}
        self._staged &= entries.keys()
        return left

    def _rebuild(self, keys: set[Any], tensors: StepTensors | None = None) -> None:
        members = defaultdict(list)
        for position in sorted(self._keys):
            if (key := self._keys[position]) in keys:
                members[key].append(self.entries[position])
        self.version, self._sharded = self.version + 1, None
        for key in keys:
            self.buckets.pop(key, None)
        for key, entries in members.items():
            self.buckets[key] = bucket = key[0](entries, key[1])
            if tensors and (moved := bucket.bind(tensors)):
                first = moved[0]
                Entry(first.position, tensors, first.settings, first.step.spec)  # Names any fault.
                raise RefusedError(first.param, "another thread changed it during the step")

    def _stage_gradient(self, entry: Entry, tensors: StepTensors) -> bool:
        """Copy a gradient unless it is plain memory in the weights' layout, and tell which."""
        param, grad = entry.param, tensors.grads[entry.position]
        if grad is None or grad.dtype != param.dtype or backends.lies_alike(param, grad):
            return False
        try:
            check_gradient(param, grad, entry.step.spec)
        except ValueError as error:
            raise RefusedError(param, str(error)) from None
        tensors.grads[entry.position] = torch.empty_like(param).copy_(grad.to_dense())
        return True
