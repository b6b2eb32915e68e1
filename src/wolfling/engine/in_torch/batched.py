"""The back end for devices without kernels of ours: a few torch operations for many tensors."""

from collections.abc import Iterator

import numpy as np

from wolfling.engine import shards, strides
from wolfling.engine.bucket import Arguments, Mask, Outputs, is_plain, merge
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.in_torch import flat, foreach
from wolfling.engine.in_torch.eager import EagerBucket
from wolfling.engine.in_torch.scalars import Scalars
from wolfling.methods.base import Phase

_CPU_BATCH, _DEVICE_BATCH = 1 << 18, 1 << 24
"""The weights in a batch. Its temporaries should fit a CPU's cache, or little of a GPU's memory."""


class BatchedBucket(EagerBucket):
    """Takes dense tensors whose update is separable. Only a phase that outputs waits for them."""

    needs_weights_layout = True

    @staticmethod
    def takes(entry: Entry, tensors: StepTensors) -> bool:
        return entry.step.is_separable and is_plain(entry, tensors)

    def run(
        self, phase: Phase, tensors: StepTensors, among: Mask | None, arguments: Arguments
    ) -> Outputs:
        program = self.entries[0].step.programs[phase]
        if not flat.takes(program):
            return super().run(phase, tensors, among, arguments)
        outputs: Outputs = {}
        for places in self._batches(self.chosen(tensors, among)):
            entries = [self.entries[place] for place in places]
            states = [entry.local_state(tensors) for entry in entries]
            names = {*program.buffer_names, "weight"}
            lists = {name: [strides.real(state[name]) for state in states] for name in names}
            scalars, found = Scalars(phase, entries, states, arguments), {}
            with np.errstate(all="ignore"):
                if (calls := foreach.calls_of(program)) is not None:
                    foreach.run(calls, scalars, lists)
                else:
                    found = flat.Flat(scalars, lists).run(int(arguments.get("capacity", 0)))
                scalars.commit()
            merge(outputs, found, np.array(places), len(self.entries))
        return outputs

    def _batches(self, places: list[int]) -> Iterator[list[int]]:
        """A tensor that shares memory with another is a batch of its own, so they take turns."""
        weights = [shards.local(self.entries[place].param) for place in places]
        extents = np.array([(x.data_ptr(), x.nbytes) for x in weights], np.int64).reshape(-1, 2)
        alone = [places[index] for index in strides.overlapping(*extents.T)]
        places = sorted(set(places) - set(alone))
        most = _CPU_BATCH if self.entries[0].param.is_cpu else _DEVICE_BATCH
        counts = [self.entries[place].count for place in places]
        yield from filter(None, (places[rows] for rows in strides.batches(counts, most)))
        yield from ([place] for place in alone)
