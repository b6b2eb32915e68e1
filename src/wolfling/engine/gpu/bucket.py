"""The Triton back end: one launch for many CUDA tensors, without waiting for the device.

Step counts and radii live on the CPU. A compiled prologue works out each tensor's scalars from
them, and one copy from pinned memory takes those and the addresses to the device.
"""

import linecache
import os
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from wolfling.engine.bucket import Arguments, Mask, Outputs, is_plain
from wolfling.engine.cpu.addresses import AddressedBucket
from wolfling.engine.cpu.launch import Launch
from wolfling.engine.entry import Entry, StepTensors
from wolfling.engine.gpu.source import write_source
from wolfling.engine.in_torch.batched import BatchedBucket
from wolfling.engine.layout import Layout
from wolfling.methods.base import Phase

# The hash behind the rounding noise overflows on purpose.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True, "sanitize_overflow": False}


class TritonBucket(AddressedBucket):
    """Takes dense CUDA tensors whose update is separable. Phases that reduce run in torch."""

    name = "triton"

    def __init__(self, entries: list[Entry], key: Any) -> None:
        super().__init__(entries, key)
        self.device = entries[0].param.device
        self.owners = self.upload(np.arange(len(entries), dtype=np.int64).repeat(self.table.chunks))
        self.prologues: dict[Phase, Launch] = {}
        self.in_torch = BatchedBucket(entries, key)

    @staticmethod
    def takes(entry: Entry, tensors: StepTensors) -> bool:
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # Which runs on CPU tensors.
        return (
            entry.step.is_separable
            and entry.step.dtype != torch.float64
            and entry.param.device.type == ("cpu" if interpreted else "cuda")
            and is_plain(entry, tensors)
        )

    def run(
        self, phase: Phase, tensors: StepTensors, among: Mask | None, arguments: Arguments
    ) -> Outputs:
        if self.entries[0].step.programs[phase].has_barriers:
            return self.in_torch.run(phase, tensors, among, arguments)
        if phase not in self.prologues:
            self.prologues[phase] = Launch(phase, self.table, worker=None)
        prologue, table = self.prologues[phase], self.table.words
        for turn in self.table.turns(among):
            prologue.run(tensors, turn, arguments)
            if prologue.layout.passes[0].has_loop and len(self.owners):
                words = self.upload(
                    np.concatenate([table, prologue.frame.scalars.view(np.int64)], None)
                )
                scalars = words[table.size :].view(torch.float64)
                with torch.cuda.device_of(words):
                    launch = compile_for_gpu(prologue.layout)[(len(self.owners),)]
                    launch(self.owners, words, scalars, **OPTIONS)
        return {}

    def upload(self, array: np.ndarray) -> torch.Tensor:
        staged = torch.from_numpy(array)
        staged = staged.pin_memory() if self.device.type == "cuda" else staged
        return staged.to(self.device, non_blocking=True)


@lru_cache(maxsize=256)
def compile_for_gpu(layout: Layout) -> Any:
    import triton
    import triton.language

    source = write_source(layout)
    # Triton reads a kernel's source back through `inspect`.
    path = f"<wolfling {zlib.crc32(source.encode()):x}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = {"__name__": __name__, "triton": triton, "tl": triton.language}
    exec(compile(source, path, "exec"), module)
    return module["step"]
