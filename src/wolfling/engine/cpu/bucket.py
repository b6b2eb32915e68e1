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
from wolfling.methods import phases
from wolfling.methods.base import Phase


class FusedBucket(AddressedBucket):
    """Takes dense CPU tensors."""

    name = "fused"

    def __init__(self, entries: list[Entry], key: Any) -> None:
        super().__init__(entries, key)
        self.launches: dict[Phase, Launch] = {}
        # Now, so that a warm-up from lr=0 has nothing to compile after its first step.
        compile_program(entries[0].step.programs[phases.update], self.table.buffers, Worker)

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
        if phase not in self.launches:
            self.launches[phase] = Launch(phase, self.table)
        launch = self.launches[phase]
        if not self.table.overlapping or not launch.layout.program.assignments:
            return launch.run(tensors, among, arguments)
        turns = [launch.run(tensors, turn, arguments) for turn in self.table.turns(among)]
        return {name: np.sum([turn[name] for turn in turns], axis=0) for name in turns[0]}
