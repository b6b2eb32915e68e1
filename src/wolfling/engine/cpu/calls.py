"""Runs what needs complete tensors between two of a kernel's passes: torch code, or a top-k."""

import ctypes
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wolfling._compat import tensors as private
from wolfling.engine import strides
from wolfling.engine.cpu.frame import Frame
from wolfling.engine.cpu.topk import topk_stats
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.passes import result
from wolfling.engine.program import Program
from wolfling.ops.barriers import TorchCall
from wolfling.ops.graph import Node
from wolfling.ops.table import Barrier, Leaf


class Batch:
    """The tensors that a frame is now set to. It holds the results that passes read by address.

    Args:
        entries: By row of the frame's tables, as are `programs`.
        scratch: The memory of each scratch buffer, which the batch's tensors share end to end.
    """

    def __init__(
        self,
        frame: Frame,
        entries: list[Entry],
        programs: list[Program],
        tensors: StepTensors,
        scratch: dict[str, Tensor],
    ) -> None:
        self.frame, self.layout, self.entries = frame, frame.layout, entries
        self.programs, self.tensors, self.scratch = programs, tensors, scratch
        rows = range(frame.args.first, frame.args.stop)
        self.rows = [row for row in rows if frame.chosen[row]]
        self.results: dict[tuple[int, str], Tensor] = {}

    def call(self, call: Node, buffers: dict[Node, str]) -> None:
        """Make a call for each tensor, as its own program has it, and pass on what it gives."""
        index, alike = self.layout.program.index_of[call], defaultdict(list)
        for row in self.rows:
            alike[self.programs[row].nodes[index].data].append(row)
        for own, rows in alike.items():
            if call.op is Barrier.TOPK_STATS:
                self._find_topk(call, buffers[call.args[0]], own, rows)
            else:
                self._call_torch(call, buffers, own, rows)

    def _find_topk(self, call: Node, buffer: str, fraction: float, rows: list[int]) -> None:
        element = ctypes.c_double if self.layout.working == torch.float64 else ctypes.c_float
        for row in rows:
            memory = (element * self.entries[row].count).from_address(
                self.frame.address(row, buffer)
            )
            stats = topk_stats(np.frombuffer(memory, element), fraction)
            for column, item in self.layout.items[call]:
                self.frame.scalars[row, column] = stats[item]

    def _call_torch(
        self, call: Node, buffers: dict[Node, str], code: TorchCall, rows: list[int]
    ) -> None:
        name, weights = result(self.layout.program, call), [self.entries[r].weight for r in rows]
        operands = [
            [self._operand(node, buffers, row, weight) for node in call.args]
            for row, weight in zip(rows, weights, strict=True)
        ]
        for row, weight, tensor in zip(rows, weights, code.on(operands), strict=True):
            self.results[row, name] = tensor = self._laid_out(tensor, weight)
            self.frame.temporaries[row, self.layout.temporaries[name]] = tensor.data_ptr()

    def _operand(self, node: Node, buffers: dict[Node, str], row: int, weight: Tensor) -> Any:
        position = self.entries[row].position
        state = self.tensors.states[position]
        if node.op is Leaf.STORED and node.data not in self.layout.dtypes:
            return state.get(node.data)
        if not node.is_field:
            return float(self.frame.column(node)[row])
        name = buffers[node]
        if (memory := self.scratch.get(name)) is not None:
            start = (self.frame.address(row, name) - memory.data_ptr()) // memory.itemsize
            tensor = memory.as_strided(weight.shape, weight.stride(), start)
        elif name in self.layout.temporaries:
            tensor = self.results[row, name]
        else:
            given = {"weight": weight, "grad": self.tensors.grads[position]}
            tensor = strides.real(given[name] if name in given else state[name])
        return tensor if tensor.ndim else tensor.view(1)

    def _laid_out(self, tensor: Tensor, weight: Tensor) -> Tensor:
        dtype = self.layout.working
        fits = (tensor.dtype, tensor.shape, tensor.is_cpu) == (dtype, weight.shape, True)
        if fits and private.is_plain_memory(tensor) and strides.same_layout(tensor, weight):
            return tensor
        return torch.empty_like(torch.atleast_1d(weight), dtype=dtype).copy_(tensor)
