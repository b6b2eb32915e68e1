"""The back end for devices without kernels of ours: a few torch operations for many tensors.

Small tensors go together and a large one in pieces, so the temporaries have a bounded size.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from wolfling.engine import shards, strides
from wolfling.engine.bucket import Arguments, Mask, Outputs, is_plain, merge
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.formats import blocks_of
from wolfling.engine.in_torch import flat, foreach
from wolfling.engine.in_torch.eager import EagerBucket
from wolfling.engine.in_torch.scalars import Scalars
from wolfling.engine.program import Program
from wolfling.methods.base import Phase

Lists = dict[str, list[Tensor]]
"""Each buffer of some tensors, by its name."""


class BatchedBucket(EagerBucket):
    """Takes dense tensors whose step is separable. Only a phase with outputs waits for them."""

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
        calls, names = foreach.calls_of(program), {*program.buffer_names, "weight"}
        outputs: Outputs = {}
        room = int(arguments.get("capacity", 0))
        for rows in self._batches(self.chosen(tensors, among)):
            entries = [self.entries[row] for row in rows]
            states = [entry.local_state(tensors) for entry in entries]
            lists = {name: [strides.real(state[name]) for state in states] for name in names}
            scalars = Scalars(phase, entries, states, arguments)
            with np.errstate(all="ignore"):
                for start, piece in _pieces(program, lists):
                    if calls is not None:
                        foreach.run(calls, scalars, piece)
                        continue
                    own = flat.Flat(scalars, piece, start).run(room)
                    room -= sum(len(values) for values in own.values() if values.ndim > 1)
                    merge(outputs, own, np.array(rows), len(self.entries))
                scalars.commit()
        return outputs

    def _batches(self, rows: list[int]) -> Iterator[list[int]]:
        """A tensor that shares memory with another is a batch of its own, so they take turns."""
        weights = [shards.local(self.entries[row].param) for row in rows]
        extents = np.array([(x.data_ptr(), x.nbytes) for x in weights], np.int64).reshape(-1, 2)
        alone = [rows[index] for index in strides.overlapping(*extents.T)]
        rows = sorted(set(rows) - set(alone))
        counts = [self.entries[row].count for row in rows]
        runs = strides.batches(counts, strides.piece_size(self.entries[0].param))
        yield from filter(None, (rows[run] for run in runs))
        yield from ([row] for row in alone)


def _pieces(program: Program, lists: Lists) -> Iterator[tuple[int, Lists]]:
    """Yield a batch as it is, or views of its one large tensor, each with its first index."""
    # Multi-tensor calls work in place and make few temporaries, so their pieces can be longer.
    pieces = strides.pieces(lists["weight"][0], 1 if foreach.calls_of(program) is None else 4)
    if len(pieces) <= 1:
        yield 0, lists
        return
    memory = {name: x.as_strided((x.numel(),), (1,)) for name, (x,) in lists.items()}
    for piece in pieces:
        runs = dict.fromkeys(program.scale_names, blocks_of(piece))
        yield piece.start, {name: [x[runs.get(name, piece)]] for name, x in memory.items()}
