"""The tables from which a program's kernels, on any device, learn of their tensors."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import TypeAlias

import torch

from wolfling.engine.formats import working_dtype
from wolfling.engine.lowering import lower
from wolfling.engine.passes import CALLS, split
from wolfling.engine.program import Program
from wolfling.ops.barriers import SAMPLE_PERIOD
from wolfling.ops.graph import Node
from wolfling.ops.table import Barrier, Leaf, Part

CHUNK = SAMPLE_PERIOD
"""Tensors are divided into chunks of this many entries, and threads share out the chunks."""

HEADER = ("count", "first chunk", "options", "fingerprint")
"""The words that come before the buffers' addresses in each tensor's row of the address table."""

Buffers: TypeAlias = tuple[tuple[str, torch.dtype], ...]
"""The name and dtype of each tensor in the address table, the weights and gradient first."""


class Layout:
    """Where a program's kernels find things. Each table has a row for each tensor or chunk.

    Attributes:
        bodies: The loop of each pass.
        prologues: The per-tensor values that are worked out before each pass.
        dtypes: The dtype of each buffer.
        addresses: The columns of the address table, which all of a step's phases share.
        temporaries: The columns of a second one, for what passes hand on to each other.
        scalars: The columns of per-tensor values. `"size"` is 0 for a tensor that is left out.
        items: For a barrier that gives several numbers, the column and index of each.
        partials: The columns of each chunk's share in the reductions.
    """

    def __init__(self, program: Program, buffers: Buffers) -> None:
        self.program, self.passes = program, split(program)
        self.bodies = [lower(program, one) for one in self.passes]
        self.working = working_dtype(program.dtype)
        self.addresses = _numbered([*HEADER, *dict(buffers)])
        used = (name for one in self.passes for name in (*one.loads.values(), *one.stores))
        self.temporaries = _numbered(name for name in used if name not in self.addresses)
        self.dtypes = dict(buffers) | dict.fromkeys(self.temporaries, self.working)
        self.prologues = [
            [node for node in (*one.scalars, *body.seeds) if node.op is not Leaf.CONSTANT]
            for one, body in zip(self.passes, self.bodies, strict=True)
        ]
        self.scalars = _numbered(chain(["size", "first entry"], *self.prologues))
        self.items = defaultdict[Node, list[tuple[int, int]]](list)
        for node in filter(lambda node: node.op is Part.ITEM, program.nodes):
            self.items[node.args[0]].append((self.scalars[node], node.data))
        sums = [n for n in program.nodes if n.is_barrier and n.op not in (*CALLS, Barrier.COLLECT)]
        self.partials = _numbered((node, part) for node in sums for part in range(2))


def _numbered(items: Iterable[Hashable]) -> dict:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
