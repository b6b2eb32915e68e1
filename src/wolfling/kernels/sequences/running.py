"""Shares tasks among the threads, and calls the kernel."""

import threading
from array import array
from typing import NamedTuple

import torch

from wolfling.jit import threads
from wolfling.kernels.sequences.recording import Sequence

_WORTH_A_THREAD = 1 << 20
_WORTH_SPLITTING = 1 << 26
"""The multiply-adds from which all the tasks repay a second thread, and from which one does."""
_MOST_KEPT = 1 << 23
"""The floats of scratch memory that stay between calls. Fresh pages cost more than the products."""

_kept = threading.local()


class Task(NamedTuple):
    """A sequence, with the addresses of its input and output."""

    sequence: Sequence
    source: int
    result: int


def run(tasks: list[Task]) -> None:
    """Carry out independent tasks. Their results do not depend on the number of threads."""
    left = sum(task.sequence.cost for task in tasks)
    count = threads.count() if left >= _WORTH_A_THREAD else 1
    tasks = sorted(tasks, key=lambda task: task.sequence.cost, reverse=True)
    # Threads work best on a matrix each, unless one matrix would keep the others waiting.
    split = 0
    for task in tasks if count > 1 else ():
        if task.sequence.cost < max(_WORTH_SPLITTING, 1.15 * left / count):
            break
        split, left = split + 1, left - task.sequence.cost
    if split:
        _call(tasks[:split], workers=1, parts=count)
    if split < len(tasks):
        _call(tasks[split:], workers=min(count, len(tasks) - split), parts=1)


def _call(tasks: list[Task], workers: int, parts: int) -> None:
    from wolfling.kernels.sequences.kernel import compiled  # It needs llvmlite.

    floats = max(task.sequence.scratch for task in tasks)
    scratch = _scratch(workers * floats)
    words = array("q", (len(tasks), 0, workers, parts, scratch.data_ptr(), floats))
    for sequence, source, result in tasks:
        words.extend((*sequence.table.buffer_info(), source, result))
    compiled()(words.buffer_info()[0])


def _scratch(floats: int) -> torch.Tensor:
    scratch = getattr(_kept, "scratch", None)
    if scratch is None or scratch.numel() < floats:
        scratch = torch.empty(floats, dtype=torch.float32, device="cpu")
        if floats <= _MOST_KEPT:
            _kept.scratch = scratch
    return scratch
