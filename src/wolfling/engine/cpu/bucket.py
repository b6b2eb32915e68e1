"""The fused back end: compiled CPU kernels, one call for all the tensors of a bucket."""

from typing import Any

import numpy as np
import torch

from wolfling.engine.bucket import Arguments, Mask, Outputs, is_plain
from wolfling.engine.cpu.addresses import AddressedBucket
from wolfling.engine.cpu.kernel import compile_program
from wolfling.engine.cpu.launch import Launch
from wolfling.engine.cpu.worker import Worker
from wolfling.engine.entry import Entry, StepTensors
from wolfling.jit import compiler
from wolfling.methods.base import Phase


class FusedBucket(AddressedBucket):
    """Takes dense CPU tensors."""

    name = "fused"

    def __init__(self, entries: list[Entry], key: Any) -> None:
        super().__init__(entries, key)
        self.launches: dict[Phase, Launch] = {}
        for program in entries[0].step.likely_programs:  # Now, so that no schedule stalls at lr=0.
            compile_program(program, self.table.buffers, Worker)

    @staticmethod
    def takes(entry: Entry, tensors: StepTensors) -> bool:
        return (
            (entry.step.is_separable or not entry.is_sharded)
            and (entry.step.dtype != torch.float16 or compiler.converts_float16())
            and entry.param.is_cpu
            and is_plain(entry, tensors)
        )

    def run(
        self, phase: Phase, tensors: StepTensors, among: Mask | None, arguments: Arguments
    ) -> Outputs:
        launch = self.launches.get(phase) or self.launches.setdefault(
            phase, Launch(phase, self.table)
        )
        if not self.table.overlapping or not launch.layout.program.assignments:
            return launch.run(tensors, among, arguments)
        turns = [launch.run(tensors, turn, arguments) for turn in self.table.turns(among)]
        return {name: np.sum([turn[name] for turn in turns], axis=0) for name in turns[0]}
