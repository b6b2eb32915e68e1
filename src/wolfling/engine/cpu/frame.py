"""The memory that a kernel works from, as Python sees it."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from wolfling.engine.bucket import Arguments, Outputs
from wolfling.engine.cpu.kernel import Kernel
from wolfling.engine.cpu.tables import KernelArgs
from wolfling.engine.layout import CHUNK, HEADER
from wolfling.jit import threads
from wolfling.ops.graph import Node
from wolfling.ops.table import Barrier, Leaf


class Frame:
    """A kernel with its tables, which `Layout` describes, for the tensors of an address table.

    Attributes:
        chosen: Which of the tensors take part.
    """

    def __init__(self, kernel: Kernel, addresses: NDArray[np.int64]) -> None:
        self.kernel, self.addresses = kernel, addresses
        self.layout = layout = kernel.layout
        count, counts = len(addresses), addresses[:, HEADER.index("count")]
        self.temporaries = np.zeros((count, len(layout.temporaries)), np.int64)
        self.scalars = np.zeros((count, len(layout.scalars)))
        self.partials = np.zeros((counts.sum() // CHUNK + count, len(layout.partials)))
        self.chosen = np.ones(count, np.bool_)
        tables = addresses, self.temporaries, self.scalars, self.partials, self.chosen
        self.args = KernelArgs(*(table.ctypes.data for table in tables), first=0, stop=count)
        self.pointer = ctypes.addressof(self.args)

        nodes, outputs = layout.program.nodes, layout.program.outputs.items()
        self._arguments = {n.data: self.column(n) for n in nodes if n.op is Leaf.ARGUMENT}
        self._sums = {name: self.column(n) for name, n in outputs if n.op is not Barrier.COLLECT}
        self._list = next((name for name, n in outputs if n.op is Barrier.COLLECT), None)

    def column(self, node: Node) -> NDArray[np.float64]:
        """Return a view of each tensor's value of a scalar."""
        return self.scalars[:, self.layout.scalars[node]]

    def address(self, row: int, buffer: str) -> int:
        if buffer in self.layout.temporaries:
            return int(self.temporaries[row, self.layout.temporaries[buffer]])
        return int(self.addresses[row, self.layout.addresses[buffer]])

    def prepare(self, arguments: Arguments, positions: NDArray[np.int64] | None = None) -> None:
        """Get ready to run. Of an argument that is an array, take the numbers at `positions`."""
        self.args.grain = threads.grain
        for name, column in self._arguments.items():
            given = arguments[name]
            column[:] = given[positions] if isinstance(given, np.ndarray) else given
        if self._list:
            capacity = int(arguments["capacity"])
            self._collected = np.empty(1 + 3 * capacity)
            self._collected[0] = 0  # The count, which is an int64.
            self.args.collected, self.args.capacity = self._collected.ctypes.data, capacity

    def run_passes(self) -> None:
        for function in self.kernel.functions:
            function(self.pointer)

    def take_outputs(self) -> Outputs:
        outputs = {name: np.where(self.chosen, sums, 0) for name, sums in self._sums.items()}
        if self._list:
            count = self._collected.view(np.int64)[0]
            outputs[self._list] = self._collected[1:].reshape(-1, 3)[:count]
            del self._collected
        return outputs
