"""Runs what needs complete tensors between two of a kernel's passes: torch code, or a top-k."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from wolfling._compat import tensors as private
from wolfling.engine import strides
from wolfling.engine.cpu.frame import Frame
from wolfling.engine.cpu.topk import topk_stats
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.passes import result
from wolfling.engine.program import Program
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
        self.weights = {row: entries[row].weight for row in rows if frame.chosen[row]}
        self.results: dict[tuple[int, str], Tensor] = {}

    def call(self, call: Node, buffers: dict[Node, str]) -> None:
        """Make a call for each tensor, as its own program has it, and pass on what it gives."""
        frame, layout = self.frame, self.layout
        index, alike = layout.program.index_of[call], defaultdict(list)
        for row in self.weights:
            alike[self.programs[row].nodes[index].data].append(row)
        for own, rows in alike.items():
            operands = [[self._operand(node, buffers, row) for node in call.args] for row in rows]
            if call.op is Barrier.TOPK_STATS:
                for row, (x,) in zip(rows, operands, strict=True):
                    stats = topk_stats(x, fraction=own)
                    for column, item in layout.items[call]:
                        frame.scalars[row, column] = stats[item]
            else:
                name = result(layout.program, call)
                for row, tensor in zip(rows, own.on(operands), strict=True):
                    self.results[row, name] = tensor = self._laid_out(tensor, self.weights[row])
                    frame.temporaries[row, layout.temporaries[name]] = tensor.data_ptr()

    def _operand(self, node: Node, buffers: dict[Node, str], row: int) -> Any:
        position, weight = self.entries[row].position, self.weights[row]
        state = self.tensors.states[position]
        if node.op is Leaf.STORED and node.data not in self.layout.dtypes:
            return state.get(node.data)
        if not node.is_field:
            return float(self.frame.column(node)[row])
        name = buffers[node]
        if (memory := self.scratch.get(name)) is not None:
            address = int(self.frame.temporaries[row, self.layout.temporaries[name]])
            start = (address - memory.data_ptr()) // memory.itemsize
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
