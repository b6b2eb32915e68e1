"""Decides which back end steps each tensor, and follows the tensors as they change.

A tensor that is to be stepped is checked once, which costs tens of microseconds. It then has an
`Entry`, which joins the `Bucket` of the tensors that run the same code on the same back end. After
that, a step only has each bucket confirm that its tensors are as they were. One that is not is
checked again by itself, and a gradient may come and go at no cost.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wolfling.engine import backends, shards
from wolfling.engine.bucket import Arguments, Bucket, Mask, Outputs, form_of, merge
from wolfling.engine.entry import Entry, RefusedError, Settings, States, StepTensors
from wolfling.engine.state import COUNTER_HEADROOM
from wolfling.methods.base import Phase
from wolfling.methods.spec import StepSpec

_GRAD = attrgetter("grad")
_NONE: Arguments = {}


class Plan:
    """The step of some groups. A position counts their parameters from first to last.

    Attributes:
        sizes: The number of parameters in each group.
        entries: By position, the tensors that have been checked.
        unfitted: Those of them whose method has yet to be fitted.
        buckets: The entries, by `Entry.bucket_key`.
        version: Goes up whenever the entries change.
    """

    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.groups: list[Settings] = []
        self.sizes: list[int] = []
        self.entries: dict[int, Entry] = {}
        self.unfitted: dict[int, Entry] = {}
        self.buckets: dict[Hashable, Bucket] = {}
        self.version = 0
        self._steps = 0
        self._owners: list[tuple[Settings, int]] = []  # Each tensor's group, and its index there.
        # These follow from the entries.
        self._unchecked: list[int] = []
        self._copying: list[Entry] = []
        self._sharded: dict[Hashable, list[int]] = {}

    # Before a step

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
        owners = [(group, i) for group, n in zip(groups, sizes, strict=True) for i in range(n)]
        with self._changing_entries():
            self.entries = {
                p: entry
                for p, entry in self.entries.items()
                if p < len(params) and entry.param is params[p] and self._owners[p] == owners[p]
            }
            self.params, self.groups, self.sizes, self._owners = params, groups, sizes, owners

    def bind(self, states: States) -> StepTensors:
        """Gather and check all that the next step reads. Only state is created or converted."""
        params = self.params
        tensors = StepTensors(params, list(map(_GRAD, params)), list(map(states.get, params)))
        for entry in self._copying:
            entry.align_gradient(tensors)

        stale = [e.position for bucket in self.buckets.values() for e in bucket.bind(tensors)]
        if self._unchecked:
            stale += [p for p in self._unchecked if self._has_work(p, tensors)]
        self._steps += 1
        if self._steps % (COUNTER_HEADROOM // 2) == 0:  # A counter may need widening.
            stale += self.entries
        if stale:
            with self._changing_entries(tensors), torch.inference_mode(False), torch.no_grad():
                self._check(sorted(set(stale)), tensors, states)
        return tensors

    # During a step

    def run(
        self,
        phase: Phase,
        tensors: StepTensors,
        among: Mask | None = None,
        arguments: Arguments = _NONE,
    ) -> Outputs:
        """Run a phase at the positions where `among` is set, or else where there is a gradient."""
        outputs: Outputs = {}
        for bucket in self.buckets.values():
            has_all = len(bucket.entries) == len(self.params)  # Then its rows are the positions.
            chosen = among if has_all or among is None else among[bucket.positions]
            if chosen is not None and not np.count_nonzero(chosen):
                continue
            own = bucket.run(phase, tensors, chosen, arguments)
            if has_all:
                return own
            merge(outputs, own, bucket.positions, len(self.params))
        return outputs

    def sharded(self) -> Mapping[Hashable, list[int]]:
        """Return the positions of the sharded entries, by placement."""
        return self._sharded

    def add_over_shards(self, sums: NDArray[np.float64]) -> NDArray[np.float64]:
        """Turn each shard's sum into its tensor's, in one exchange for each placement."""
        for positions in self._sharded.values():
            like = self.params[positions[0]]
            parts = torch.from_numpy(sums[positions]).to(like.device)
            sums[positions] = shards.total(parts, like).cpu().numpy()
        return sums

    def rebind(self, entries: list[Entry], tensors: StepTensors) -> None:
        """Accept that the step itself has changed the metadata or codes of these entries."""
        with self._changing_entries(tensors):
            for entry in entries:
                entry.forget_fingerprint(tensors.states[entry.position])
                self.buckets.pop(entry.bucket_key, None)

    # Checking tensors

    def _spec(self, position: int) -> StepSpec:
        settings, index = self._owners[position]
        return settings.spec_for(self.params[position], index)

    def _has_work(self, position: int, tensors: StepTensors) -> bool:
        """Tell whether a tensor has a gradient, an average to advance, or a later phase."""
        settings, index = self._owners[position]
        if tensors.grads[position] is not None:
            return True
        if settings.spec.averages and tensors.states[position]:
            return True
        return bool(
            tensors.params[position].requires_grad
            and settings.methods.get(index, settings.spec.method).later_phases
            and self._spec(position).method.later_phases
        )

    def _check(self, positions: list[int], tensors: StepTensors, states: States) -> None:
        """Make new entries for these tensors, or none for those that the step has no work for."""
        for position in positions:
            self.entries.pop(position, None)
        working = [p for p in positions if self._has_work(p, tensors)]
        for first, *others in self._alike(working, tensors):
            entry = self._new_entry(first, tensors, states)
            if others and entry.can_be_cloned:
                entries = [entry, *entry.clones(others, tensors, states)]
            else:
                entries = [entry, *(self._new_entry(p, tensors, states) for p in others)]
            by_position = {one.position: one for one in entries}
            self.entries |= by_position
            if entry.step.spec.method.needs_fit(tensors.states[first], entry.step.dtype):
                self.unfitted |= by_position

    def _alike(self, positions: list[int], tensors: StepTensors) -> Iterable[list[int]]:
        """Gather the tensors that have no state yet and the same form, so one check serves all."""
        lists: dict[Hashable, list[int]] = defaultdict(list)
        for p in positions:
            (settings, index), param = self._owners[p], tensors.params[p]
            own = settings.methods.get(index), settings.tensor_constants.get(param)
            form = settings, own, form_of(param), form_of(tensors.grads[p])
            lists[p if tensors.states[p] else form].append(p)
        return lists.values()

    def _new_entry(self, position: int, tensors: StepTensors, states: States) -> Entry:
        """Check one tensor, complete its state, and choose its back end."""
        entry = Entry(position, tensors, self._owners[position][0], self._spec(position))
        tensors.states[position] = states[entry.param]
        entry.conform(tensors.states[position])
        backend = backends.choose(entry, tensors)
        entry.copies_gradient = backend.needs_weights_layout and entry.align_gradient(tensors)
        entry.bucket_key = backend, backend.key(entry, tensors)
        return entry

    # Keeping the rest in line with the entries

    @contextmanager
    def _changing_entries(self, tensors: StepTensors | None = None) -> Iterator[None]:
        """Bring all up to date afterwards. After an error, the next step starts afresh."""
        try:
            yield
            self._index_entries()
            self._fill_buckets(tensors)
        except BaseException:
            self.groups, self.entries = [], {}
            raise

    def _index_entries(self) -> None:
        self.version += 1
        self.entries = entries = dict(sorted(self.entries.items()))
        self.unfitted = {p: entry for p, entry in self.unfitted.items() if entries.get(p) is entry}
        self._unchecked = [p for p in range(len(self.params)) if p not in entries]
        self._copying = [entry for entry in entries.values() if entry.copies_gradient]
        self._sharded = {}
        for position, entry in entries.items():
            if entry.is_sharded:
                self._sharded.setdefault(shards.placement(entry.param), []).append(position)

    def _fill_buckets(self, tensors: StepTensors | None) -> None:
        """Keep each bucket whose entries are the same. In a step, bind the new ones at once."""
        members = defaultdict(list)
        for entry in self.entries.values():
            members[entry.bucket_key].append(entry)
        old, self.buckets = self.buckets, {}
        for (backend, key), entries in members.items():
            bucket = old.get((backend, key))
            if bucket is None or bucket.entries != entries:
                bucket = backend(entries, key)
                if tensors and (changed := bucket.bind(tensors)):
                    first = changed[0]  # A clone has had no check, so one may yet name a fault.
                    Entry(first.position, tensors, first.settings, first.step.spec)
                    raise RefusedError(first.param, "another thread changed it during the step")
            self.buckets[backend, key] = bucket
