"""Runs a separable program on many CUDA tensors in one launch, without waiting for the device.

Step counts and radii live on the CPU. The CPU kernel's prologue works out each tensor's scalars
from them, and one copy from pinned memory takes those and the addresses to the device.
"""

import linecache
import os
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from wolfling.engine.cpu import launch
from wolfling.engine.cpu.tables import Job
from wolfling.engine.gpu.source import write_source
from wolfling.engine.layout import CHUNK, Layout
from wolfling.engine.member import Member
from wolfling.engine.program import Program


class Launch(launch.Launch):
    """One program, ready to run on tensors of one device."""

    name = "triton"

    @staticmethod
    def takes(member: Member) -> bool:
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # Which runs on CPU tensors.
        return (
            member.program.separable
            and member.program.dtype != torch.float64
            and launch.can_address(member, "cpu" if interpreted else "cuda")
        )

    def __init__(self, program: Program, members: list[Member]) -> None:
        super().__init__(program, members)
        (self.batch,) = self.batches
        self.batch.job[Job.ENTRIES] = 0  # Which leaves the CPU nothing but the prologue.
        self.kernel, self.device = compile_for_gpu(program), members[0].weight.device
        chunks = -(-self.batch.rows["count"] // CHUNK)
        self.owners = self.upload(np.arange(len(members)).repeat(chunks))

    def run(self, grads: np.ndarray, values: list[Any]) -> None:
        super().run(grads, values)
        table, scalars = self.batch.table, self.batch.scalars.view(np.int64)
        words = self.upload(np.concatenate([table, scalars], axis=None))
        with torch.cuda.device_of(words):
            self.kernel[(len(self.owners),)](
                self.owners,
                words,
                words[table.size :].view(torch.float64),
                table.shape[1],
                num_warps=8,
            )

    def upload(self, array: np.ndarray) -> torch.Tensor:
        staged = torch.from_numpy(array)
        staged = staged.pin_memory() if self.device.type == "cuda" else staged
        return staged.to(self.device, non_blocking=True)


@lru_cache(maxsize=256)
def compile_for_gpu(program: Program) -> Any:
    import triton
    import triton.language

    source = write_source(Layout(program))
    # Triton reads a kernel's source back through `inspect`.
    path = f"<wolfling {zlib.crc32(source.encode()):x}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = {"__name__": __name__, "triton": triton, "tl": triton.language}
    exec(compile(source, path, "exec"), module)
    return module["step"]
