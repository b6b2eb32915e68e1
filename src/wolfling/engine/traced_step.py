"""The programs of all of a step's phases, and the state that they need between them."""

import sys
from functools import lru_cache

import torch

from wolfling.engine.formats import scales_of, working_dtype
from wolfling.engine.program import trace
from wolfling.methods import phases
from wolfling.methods.spec import StepSpec

BLOCK_ORDER = "block_order"
"""The entry of the state that tells in which order of dimensions int8 blocks run."""


class TracedStep:
    """A spec, traced for weights of one dtype.

    Attributes:
        slots: The entries of the state that some phase uses.
        formats: The format of each of those, and of the weights, that is rounded when stored.
        buffers: The dtype of each of the state's tensors that kernels address.
        codes: Those of them that hold int8 codes.
        metadata: The plain numbers in the state that the step depends on.
        signature: Text that is the same where the same compiled code serves.
    """

    def __init__(self, spec: StepSpec, dtype: torch.dtype) -> None:
        self.spec, self.dtype, self.working = spec, dtype, working_dtype(dtype)
        every = [
            phases.update,
            phases.advance_state,
            phases.measure_gradient,
            *spec.method.later_phases,
        ]
        every += [phases.advance_average] * spec.averages
        self.programs = {phase: trace(phase, spec, dtype) for phase in every}
        programs = self.programs.values()
        self.is_separable = all(program.is_separable for program in programs)
        used = {name for program in programs for name in program.slots}
        self.slots = {name: slot for name, slot in spec.slots.items() if name in used}
        self.formats = {name: one for p in programs for name, one in p.formats.items()}
        self.codes = [name for name, one in self.formats.items() if one.scale]
        self.buffers = {
            name: self.formats[name].dtype if name in self.formats else self.working
            for name, slot in self.slots.items()
            if not callable(slot.shape)
        } | {scales_of(name): torch.float32 for name in self.codes}
        self.metadata = [*spec.method.metadata, *[BLOCK_ORDER] * bool(self.codes)]
        self.signature = sys.intern("".join(program.signature for program in programs))


trace_step = lru_cache(maxsize=1024)(TracedStep)
