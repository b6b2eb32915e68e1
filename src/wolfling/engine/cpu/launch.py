"""Binds one phase's kernel to a bucket's tables, and runs its passes."""

import ctypes
import math
from typing import Any

import numpy as np
import torch

from wolfling.engine import strides
from wolfling.engine.addresses import AddressTable
from wolfling.engine.bucket import Arguments, Mask, Outputs
from wolfling.engine.cpu.calls import Calls
from wolfling.engine.cpu.emitter import Job
from wolfling.engine.cpu.kernel import compile_program
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.entry import StepTensors
from wolfling.jit import threads
from wolfling.methods.base import Stage
from wolfling.ops.graph import Node
from wolfling.ops.table import Barrier, Leaf

_FIRST, _LAST, _GRAIN = map(int, (Job.FIRST, Job.LAST, Job.GRAIN))
_BATCH = 1 << 20
"""A program of several passes takes about this many weights at a time, so they stay in cache."""


class Launch:
    """One phase, ready to run on the tensors of an address table.

    Attributes:
        scalars: Each tensor's row of `Layout.scalars`.
    """

    def __init__(
        self, phase: Stage, table: AddressTable, worker: type[Worker] | None = Worker
    ) -> None:
        self.table, self.entries = table, table.entries
        self.programs = [entry.step.programs[phase] for entry in self.entries]
        self.kernel = compile_program(self.programs[0], table.buffers, worker)
        self.layout = layout = self.kernel.layout
        self.scalars = np.zeros((len(self.entries), len(layout.scalars)))
        self.temporaries = np.zeros((len(self.entries), len(layout.temporaries)), np.int64)
        self.partials = np.zeros((table.chunks.sum(), len(layout.partials)))
        self.arguments = {}
        for place, node in enumerate(layout.program.nodes):
            if node.op is Leaf.NUMBER:
                self.column(node)[:] = [program.nodes[place].data for program in self.programs]
            elif node.op is Leaf.COUNT:
                self.column(node)[:] = [entry.unsharded.numel() for entry in self.entries]
            elif node.op is Leaf.ARGUMENT:
                self.arguments[node.data] = self.column(node)
        self.chosen = np.zeros(len(self.entries), np.bool_)
        arrays = table.words, self.temporaries, self.scalars, self.partials, self.chosen
        self.job = (ctypes.c_int64 * len(Job))(*(one.ctypes.data for one in arrays))
        self.job[Job.LAST] = len(self.entries)
        outputs = layout.program.outputs.items()
        self.list_name = next((name for name, node in outputs if node.op is Barrier.COLLECT), None)
        self.sums = {name: self.column(node) for name, node in outputs if name != self.list_name}
        self.batches = strides.batches(
            table.counts.tolist(), math.inf if layout.program.is_separable else _BATCH
        )
        needs_python = layout.temporaries or any(sweep.calls for sweep in layout.passes)
        self.is_whole = len(self.batches) == 1 and not needs_python

    def column(self, node: Node) -> Any:
        return self.scalars[:, self.layout.scalars[node]]

    def run(self, tensors: StepTensors, among: Mask | None, arguments: Arguments) -> Outputs:
        self.chosen[:] = self.table.has_grad if among is None else among
        self.job[_GRAIN] = threads.grain
        for name, column in self.arguments.items():
            given = arguments[name]
            column[:] = given[self.table.positions] if isinstance(given, np.ndarray) else given
        if self.list_name:
            finds = np.empty(1 + 3 * (capacity := int(arguments["capacity"])))
            finds[0], self.job[Job.FINDS], self.job[Job.CAPACITY] = 0, finds.ctypes.data, capacity
        self._run_passes(tensors)
        outputs = {name: np.where(self.chosen, sums, 0) for name, sums in self.sums.items()}
        if self.list_name:
            outputs[self.list_name] = finds[1:].reshape(-1, 3)[: finds[:1].view(np.int64)[0]]
        return outputs

    def _run_passes(self, tensors: StepTensors) -> None:
        if self.is_whole:
            for function in self.kernel.functions:
                function(self.job)
            return
        layout, counts = self.layout, self.table.counts
        names = [name for name in layout.temporaries if name.startswith("scratch")]
        longest = max(counts[rows].sum() for rows in self.batches) if names else 0
        scratch = {name: torch.empty(longest, dtype=layout.working, device="cpu") for name in names}
        for rows in self.batches:
            self.job[_FIRST], self.job[_LAST] = rows.start, rows.stop
            starts = counts[rows].cumsum() - counts[rows] if names else counts[:0]
            for name, memory in scratch.items():
                addresses = memory.data_ptr() + memory.itemsize * starts
                self.temporaries[rows, layout.temporaries[name]] = addresses
            calls = None
            for function, sweep in zip(self.kernel.functions, layout.passes, strict=True):
                function(self.job)
                for call, buffers in sweep.calls:
                    calls = calls or Calls(self, tensors, rows, scratch)
                    calls.run(call, buffers)
