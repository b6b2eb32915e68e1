"""The tables from which a program's kernels, on any device, learn of their tensors."""

from typing import Any

from wolfling.engine.formats import BLOCK, working_dtype
from wolfling.engine.passes import split
from wolfling.engine.program import Program

CHUNK = 16 * BLOCK
"""Tensors are cut into chunks of this many entries, and threads share out the chunks."""


class Layout:
    """Where a program's kernels find things.

    Attributes:
        places: The dtype of each tensor that the kernels address.
        rows: The rows of the table: each tensor's count, first entry, first chunk and addresses.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.passes = program, split(program)
        self.working = working_dtype(program.dtype)
        self.places = {"grad": program.dtype, "weight": program.dtype, **program.places}
        for sweep in self.passes:
            for place in (*sweep.loads.values(), *sweep.stores):
                self.places.setdefault(place, self.working)
        self.rows = _numbered(["count", "first entry", "first chunk", *self.places])
        self.scalars = _numbered([node for sweep in self.passes for node in sweep.scalars])
        reductions = [node for sweep in self.passes for node in sweep.reductions]
        self.partials = _numbered([(node, part) for node in reductions for part in range(2)])


def _numbered(items: list[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(items)}
