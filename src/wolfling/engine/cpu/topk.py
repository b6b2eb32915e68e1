"""`ops.topk_stats` by the search of `engine/topk.py`: one pass, where `torch.topk` takes many."""

import threading
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wolfling import ops
from wolfling.engine.cpu.frame import Frame
from wolfling.engine.cpu.kernel import Kernel
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.layout import HEADER
from wolfling.engine.program import Program
from wolfling.engine.topk import Search, partition
from wolfling.ops.barriers import count_and_list
from wolfling.ops.graph import Extent, Node, in_order
from wolfling.ops.table import Leaf
from wolfling.ops.tracing import Traced

_SMALL = 24_576
"""Up to this many entries, it is quicker to select among them all."""


def topk_stats(values: NDArray[Any], fraction: float) -> tuple[float, float, int, float]:
    """As `ops.topk_stats`, for a flat and contiguous array."""
    if not len(values):
        return 0.0, 0.0, 0, 0.0
    k = ops.count_of(fraction, len(values))
    narrowed = _narrow(values, k) if len(values) > _SMALL and values.itemsize == 4 else None
    above, squares, near = narrowed or (0, 0.0, np.abs(values))
    threshold, room, tied = partition(near, k - above)
    rest = near[above - k :]
    if narrowed:
        rest.sort()  # The list's order depends on the threads, and its sum must not.
    return (
        threshold,
        room / max(tied, 1),
        k,
        squares + float(np.square(rest, dtype=np.float64).sum()),
    )


def _narrow(values: NDArray[np.float32], k: int) -> tuple[int, float, NDArray[Any]] | None:
    """Return the count and the squares of the magnitudes above a range, and those inside it.

    The k-th largest is among the latter, unless that is 0 or the last. Then this returns None.
    """
    frame, indices = _tools(len(values), threading.get_ident())
    frame.addresses[0, -1] = values.ctypes.data
    search = Search(len(values))
    search.begin(k, np.abs(values.take(indices)))
    while not search.is_zero:
        low, high = search.bounds()
        frame.prepare({"low": low, "high": high, "capacity": search.capacity})
        frame.run_passes()
        outputs = frame.take_outputs()
        above, inside = int(outputs["above"][0]), int(outputs["inside"][0])
        if search.observe(above, inside) and not search.is_zero:
            return above, float(outputs["squares"][0]), outputs["found"][:, -1].astype(np.float32)
    return None


@cache
def _kernel() -> Kernel:
    magnitudes = abs(Traced(Node(Leaf.STORED, data="weight", extent=Extent.FIELD)))
    low, high = (Traced(Node(Leaf.ARGUMENT, data=name)) for name in ("low", "high"))
    above = ops.where(magnitudes > high, magnitudes, 0.0)
    traced = count_and_list(magnitudes, low, high) | {"squares": ops.dot(above, above)}
    outputs = {name: value.node for name, value in traced.items()}
    program = Program(torch.float32, in_order(outputs.values()), outputs=outputs)
    return Kernel(program, (("weight", torch.float32),), Worker)


@lru_cache(maxsize=1024)
def _tools(count: int, thread: int) -> tuple[Frame, NDArray[np.int64]]:
    """Return a thread's frame for tensors of some size, and the indices to sample them at."""
    addresses = np.zeros((1, len(HEADER) + 1), np.int64)
    addresses[0, HEADER.index("count")] = count
    indices = np.random.default_rng(0).integers(count, size=round(count ** (2 / 3) / 3))
    return Frame(_kernel(), addresses), np.sort(indices)
