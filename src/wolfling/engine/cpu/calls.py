"""Runs torch code on whole tensors between two of a kernel's passes."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from wolfling._compat import tensors as private
from wolfling.engine import strides
from wolfling.engine.cpu.topk import topk_stats
from wolfling.engine.entry import StepTensors
from wolfling.engine.passes import result
from wolfling.ops.graph import Node
from wolfling.ops.table import Barrier, Leaf

if TYPE_CHECKING:
    from wolfling.engine.cpu.launch import Launch


class Calls:
    """The calls of one batch of tensors. It holds their results, which passes read by address."""

    def __init__(
        self, launch: "Launch", tensors: StepTensors, rows: slice, scratch: dict[str, Tensor]
    ) -> None:
        self.launch, self.layout, self.tensors, self.scratch = (
            launch,
            launch.layout,
            tensors,
            scratch,
        )
        chosen = (row for row in range(rows.start, rows.stop) if launch.chosen[row])
        self.weights = {row: launch.entries[row].weight for row in chosen}
        self.results: dict[tuple[int, str], Tensor] = {}

    def run(self, call: Node, buffers: dict[Node, str]) -> None:
        """Make a call for each tensor, as its own program has it, and pass on what it gives."""
        launch, program = self.launch, self.layout.program
        alike = defaultdict(list)
        for row in self.weights:
            alike[launch.programs[row].nodes[program.index_of[call]].data].append(row)
        for own, rows in alike.items():
            operands = [[self._operand(node, buffers, row) for node in call.args] for row in rows]
            if call.op is Barrier.TOPK_STATS:
                stats = [topk_stats(x, own) for (x,) in operands]
                for row, values in zip(rows, stats, strict=True):
                    for column, item in self.layout.items[call]:
                        launch.scalars[row, column] = values[item]
                continue
            name = result(program, call)
            for row, tensor in zip(rows, own.on(operands), strict=True):
                self.results[row, name] = tensor = self._laid_out(tensor, self.weights[row])
                launch.temporaries[row, self.layout.temporaries[name]] = tensor.data_ptr()

    def _operand(self, node: Node, buffers: dict[Node, str], row: int) -> Any:
        position, weight = self.launch.entries[row].position, self.weights[row]
        state = self.tensors.states[position]
        if node.op is Leaf.STORED and node.data not in self.layout.dtypes:
            return state.get(node.data)
        if not node.is_field:
            return float(self.launch.column(node)[row])
        name = buffers[node]
        if (memory := self.scratch.get(name)) is not None:
            address = int(self.launch.temporaries[row, self.layout.temporaries[name]])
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
