"""Runs one phase's kernel on the tensors of a bucket."""

import math

import numpy as np
import torch

from wolfling.engine import strides
from wolfling.engine.bucket import Arguments, Mask, Outputs
from wolfling.engine.cpu.addresses import AddressTable
from wolfling.engine.cpu.calls import Batch
from wolfling.engine.cpu.frame import Frame
from wolfling.engine.cpu.kernel import compile_program
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.entry import StepTensors
from wolfling.methods.base import Phase
from wolfling.ops.table import Leaf

_BATCH = 1 << 20
"""A program of several passes takes about this many weights at a time, so they stay in cache."""


class Launch:
    """One phase, ready to run on the tensors of an address table."""

    def __init__(
        self, phase: Phase, table: AddressTable, worker: type[Worker] | None = Worker
    ) -> None:
        self.table = table
        self.programs = [entry.step.programs[phase] for entry in table.entries]
        kernel = compile_program(self.programs[0], table.buffers, worker)
        self.frame, self.layout = Frame(kernel, table.words), kernel.layout
        program = self.layout.program
        for index, node in enumerate(program.nodes):
            if node.op is Leaf.NUMBER:
                self.frame.column(node)[:] = [own.nodes[index].data for own in self.programs]
            elif node.op is Leaf.COUNT:
                self.frame.column(node)[:] = [entry.unsharded.numel() for entry in table.entries]
        most = math.inf if program.is_separable else _BATCH
        self.batches = strides.batches(table.counts.tolist(), most)
        # A batch's tensors lie end to end in each scratch buffer.
        self.scratch_names = [n for n in self.layout.temporaries if n.startswith("scratch")]
        ends = np.concatenate([table.counts[rows].cumsum() for rows in self.batches])
        self.scratch_starts, self.scratch_size = ends - table.counts, int(ends.max())
        has_calls = any(one.calls for one in self.layout.passes)
        self.needs_python = len(self.batches) > 1 or has_calls or bool(self.scratch_names)

    def run(self, tensors: StepTensors, among: Mask | None, arguments: Arguments) -> Outputs:
        frame = self.frame
        frame.chosen[:] = self.table.has_grad if among is None else among
        frame.prepare(arguments, self.table.positions)
        if self.needs_python:
            self._run_in_batches(tensors)
        else:
            frame.run_passes()
        return frame.take_outputs()

    def _run_in_batches(self, tensors: StepTensors) -> None:
        """Run all the passes on one batch, and the calls between them, before the next batch."""
        frame, layout, scratch = self.frame, self.layout, {}
        for name in self.scratch_names:
            memory = torch.empty(self.scratch_size, dtype=layout.working, device="cpu")
            addresses = memory.data_ptr() + memory.itemsize * self.scratch_starts
            scratch[name], frame.temporaries[:, layout.temporaries[name]] = memory, addresses
        for rows in self.batches:
            frame.args.first, frame.args.stop = rows.start, rows.stop
            batch = None
            for function, one in zip(frame.kernel.functions, layout.passes, strict=True):
                function(frame.pointer)
                for call, buffers in one.calls:
                    batch = batch or Batch(
                        frame, self.table.entries, self.programs, tensors, scratch
                    )
                    batch.call(call, buffers)
