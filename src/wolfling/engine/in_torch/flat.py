"""Runs any separable program on many tensors at once, by copying them end to end.

The copy has a row for each block, and each tensor starts a new row. So a per-tensor value or a
block's scale is a column, and the number of operations does not depend on the number of tensors.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wolfling._compat.tensors import foreach
from wolfling.engine import stored
from wolfling.engine.bucket import Outputs
from wolfling.engine.formats import BLOCK, scales_of, working_dtype
from wolfling.engine.in_torch.eager import apply, to_numpy
from wolfling.engine.in_torch.scalars import Scalars
from wolfling.engine.lowering import Body, lower
from wolfling.engine.passes import split
from wolfling.engine.program import Program
from wolfling.ops.graph import Extent, Node, in_order, lifetimes
from wolfling.ops.table import BOOL, INT, REAL, Barrier, Leaf, Part


def takes(program: Program) -> bool:
    """Whether all that a program sums or collects is an output as it stands."""
    barriers = {node for node in program.nodes if node.is_barrier}
    return (
        program.is_separable
        and barriers == set(program.outputs.values())
        and all(node.op in (Barrier.DOT, Barrier.COLLECT) for node in barriers)
    )


@lru_cache(maxsize=256)
def _lowered(program: Program) -> tuple[Program, Body, list[tuple[Node, list[Node]]]]:
    body = lower(program, split(program)[0])
    roots = [node for store in body.stores for node in (store.code, store.scale) if node]
    roots += [arg for output in program.outputs.values() for arg in output.args]
    kept = [*body.decoded.values(), *roots]
    return program, body, lifetimes(in_order(kept), kept)


class Flat:
    """One run of a phase on a batch of dense tensors that all have their weights' layout.

    Args:
        start: The index of the first entry, if the batch is a piece of one tensor.
    """

    def __init__(self, scalars: Scalars, tensors: dict[str, list[Tensor]], start: int) -> None:
        # Equal programs are lowered once, so the scalars must be those of that same graph.
        scalars.program, self.body, self.order = _lowered(scalars.program)
        self.scalars, self.program, self.tensors = scalars, scalars.program, tensors
        self.start = start
        self.working, self.device = working_dtype(self.program.dtype), tensors["weight"][0].device
        self.counts = np.array([weight.numel() for weight in tensors["weight"]], np.int64)
        self.rows = -(-self.counts // BLOCK)
        self.owners = np.arange(len(self.rows)).repeat(self.rows)
        self.first_rows = self.rows.cumsum() - self.rows
        starts = BLOCK * (np.arange(len(self.owners)) - self.first_rows[self.owners])
        lanes = torch.arange(BLOCK, dtype=torch.int32, device=self.device)
        self.index = self.upload((start + starts).astype(np.int32)) + lanes
        self.inside = lanes < self.upload(self.counts[self.owners] - starts)

    def run(self, capacity: int) -> Outputs:
        values: dict[Node, Any] = {}
        for node, done_with in self.order:
            source = self.body.decoded.get(node)
            values[node] = values[source] if source else self.compute(node, values)
            for finished in done_with:
                del values[finished]
        for store in self.body.stores:
            targets = self.raw(store.buffer)
            codes = values[store.code].to(targets[0].dtype).expand_as(self.index).contiguous()
            foreach("copy_")(targets, self.views(codes, targets))
            if store.scale:
                scales = values[store.scale].flatten().float().split(self.rows.tolist())
                foreach("copy_")(self.tensors[scales_of(store.buffer)], scales)
                for state in self.scalars.states:
                    stored.pair(state, store.buffer)
        outputs = self.program.outputs.items()
        return {n: self.output(a, [values[arg] for arg in a.args], capacity) for n, a in outputs}

    def compute(self, node: Node, values: dict[Node, Any]) -> Any:
        dtype = {REAL: self.working, INT: torch.int32, BOOL: torch.bool}[node.kind]
        if node.extent is Extent.SCALAR:
            value = self.scalars.operand(node, self.working)
            return self.upload(value[self.owners]) if np.ndim(value) else value
        if node.op is Leaf.INDEX:
            return self.index
        if node.op is Leaf.LOAD and node.extent is Extent.BLOCK:
            return torch.cat(self.tensors[node.data])[:, None].to(dtype)
        if node.op is Leaf.LOAD:
            sources = self.raw(node.data)
            flat = sources[0].new_zeros(self.index.shape)
            foreach("copy_")(self.views(flat, sources), sources)
            return flat.to(dtype)
        args = [values[arg] for arg in node.args]
        if node.op is Part.BLOCK_PEAK:
            return torch.where(self.inside, args[0].nan_to_num(0, 0, 0), 0).amax(1, keepdim=True)
        return apply(node, args, self.working)

    def output(self, node: Node, args: list[Any], capacity: int) -> Any:
        if node.op is Barrier.DOT:
            x, y = (arg if isinstance(arg, Tensor) else float(arg) for arg in args)
            sums = to_numpy(torch.where(self.inside, x * y, 0).sum(1))
            return np.bincount(self.owners, sums, len(self.rows))
        cells = (args[0] & self.inside).flatten().nonzero()[:capacity, 0]
        scores, cells = to_numpy(args[1].flatten()[cells]), cells.cpu().numpy()
        owners = self.owners[cells // BLOCK]
        indices = self.start + cells - BLOCK * self.first_rows[owners]
        return np.stack([owners, indices, scores], axis=1)

    def raw(self, buffer: str) -> list[Tensor]:
        """A buffer's tensors as the dtype that their bytes are read and written as."""
        rounded, tensors = self.program.formats.get(buffer), self.tensors[buffer]
        is_recast = rounded and rounded.code_dtype != rounded.dtype
        return [x.view(rounded.code_dtype) for x in tensors] if rounded and is_recast else tensors

    def views(self, flat: Tensor, like: list[Tensor]) -> list[Tensor]:
        starts = (BLOCK * self.first_rows).tolist()
        return [flat.as_strided(x.shape, x.stride(), i) for x, i in zip(like, starts, strict=True)]

    def upload(self, column: Any) -> Tensor:
        # Only CUDA has taken what it needs of ordinary memory when such a copy returns. Another
        # device, such as MPS, would go on to read an array that has been freed.
        is_safe = self.device.type == "cuda"
        return torch.from_numpy(column[:, None]).to(self.device, non_blocking=is_safe)
