"""Polar factors in one call of a generated kernel, for float32 on the CPU."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from wolfling import jit
from wolfling._compat.tensors import is_plain_memory
from wolfling.kernels.sequences import recording
from wolfling.kernels.sequences.recording import Memory, Recorder, View
from wolfling.kernels.sequences.running import Task, run
from wolfling.linalg.blocks import Blocks
from wolfling.linalg.newton_schulz import GRAM_ASPECT, NewtonSchulz, polar_factor


def takes(tensor: Tensor) -> bool:
    is_float32_on_cpu = tensor.dtype == torch.float32 and tensor.is_cpu
    return is_float32_on_cpu and is_plain_memory(tensor) and jit.available()


def polar_factors(tensors: Sequence[Tensor], method: NewtonSchulz, blocks: Blocks) -> list[Tensor]:
    """Each tensor's rows must lie one after the other in memory, without gaps."""
    tasks, results = [], []
    for tensor in tensors:
        results.append(result := torch.empty_like(tensor))
        source, target = tensor.data_ptr(), result.data_ptr()
        for sequence, offset in _sequences(tensor.shape, method, blocks):
            tasks.append(Task(sequence, source + offset, target + offset))
    run(tasks)
    return results


@lru_cache(maxsize=1024)
def _sequences(
    shape: torch.Size, method: NewtonSchulz, blocks: Blocks
) -> list[tuple[recording.Sequence, int]]:
    """Return the sequence for each block of rows, and the bytes before that block."""
    rows, columns = shape[0], shape[1:].numel()
    height = blocks.height(rows)
    gain = blocks.gain_for(height, columns)
    return [
        (_record(min(height, rows - top), columns, method, gain), 4 * top * columns)
        for top in range(0, rows, height)
    ]


@lru_cache(maxsize=1024)
def _record(rows: int, columns: int, method: NewtonSchulz, gain: float) -> recording.Sequence:
    source, target = (View(memory, 0, columns) for memory in (Memory.INPUT, Memory.OUTPUT))
    if rows < columns:
        source, target, rows, columns = source.transposed, target.transposed, columns, rows
    recorder, on_gram = Recorder(), rows >= GRAM_ASPECT * columns
    result = polar_factor(recorder, recorder.load(source, rows, columns), method, on_gram)
    recorder.store(result, target, gain)
    return recorder.finish()
