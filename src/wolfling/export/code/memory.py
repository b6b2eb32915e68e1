"""Where everything lies: in the file of weights, in the workspace, and in a run's context."""

import numpy as np

from wolfling.export.arrays import Buffer, Role
from wolfling.export.graph import Graph
from wolfling.export.passes import plan_workspace
from wolfling.export.sizes import THREADS, Free
from wolfling.export.steps import each_kernel

ALIGNMENT = 64
"""Every buffer starts a line of the cache."""

SLACK = 128
"""The bytes around each slot of the workspace, which kernels may read but never use."""

_MAGIC = b"wolfling weights 1\n"


class Memory:
    """Each buffer lies at some bytes from a *base*: the weights, an input, an output or a slot.

    The *context* is an array of 64-bit words that all steps are given. It holds the run's status,
    the bytes of a thread's scratch, each free size, and the address of each base.

    Attributes:
        messages: The text of each status that a step or a check may report. 0 is success.
    """

    STATUS, SCRATCH_BYTES = 0, 1

    def __init__(self, graph: Graph) -> None:
        free = (size for view in graph.inputs for size in view.shape if isinstance(size, Free))
        self.size_words = {size: 2 + i for i, size in enumerate(dict.fromkeys([THREADS, *free]))}
        self.weights_word = 2 + len(self.size_words)
        self.slots = plan_workspace(graph.steps)
        self.places: dict[Buffer | None, tuple[int, int]] = {}
        own_bases = [[view.buffer] for view in (*graph.inputs, *graph.outputs)]
        own_bases += [list(slot.buffers) for slot in self.slots]
        for word, buffers in enumerate(own_bases, self.weights_word + 1):
            self.places |= dict.fromkeys(buffers, (word, 0))
        self.words = self.weights_word + 1 + len(own_bases)
        self.weights = self._gather_constants(graph)
        self.messages = ["There is no error."]

    def _gather_constants(self, graph: Graph) -> np.ndarray:
        """Lay the constants out in the order in which they are read, after a line of text."""
        read = [view for kernel in each_kernel(graph.steps) for view in kernel.reads()]
        buffers = dict.fromkeys(view.buffer for view in (*read, *graph.state))
        constants = [buffer for buffer in buffers if buffer and buffer.role is Role.CONSTANT]
        end = ALIGNMENT
        for buffer in constants:
            self.places[buffer] = self.weights_word, end
            end += buffer.bytes + -buffer.bytes % ALIGNMENT
        weights = np.zeros(end, np.uint8)
        weights[: len(_MAGIC)] = list(_MAGIC)
        for buffer in constants:
            assert buffer.data is not None
            start = self.places[buffer][1]
            weights[start : start + buffer.bytes] = buffer.data.numpy().view(np.uint8)
        return weights

    def status(self, message: str) -> int:
        """Return the number of an error."""
        if message not in self.messages:
            self.messages.append(message)
        return self.messages.index(message)
