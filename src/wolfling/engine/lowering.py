"""Writes a pass's decoding, rounding noise and encoding into its graph.

What is left for a compiling back end is to load and store buffers as they lie, and to render the
primitives.
"""

from collections import Counter
from dataclasses import dataclass

import torch

from wolfling.engine.formats import rounding_noise, scales_of
from wolfling.engine.passes import Pass
from wolfling.engine.program import Program
from wolfling.ops.graph import Extent, Node, in_order
from wolfling.ops.table import INT, REAL, Leaf, Part
from wolfling.ops.tracing import Traced


@dataclass(frozen=True, eq=False)
class Store:
    """A value on its way to a buffer.

    Attributes:
        code: What the buffer receives.
        scale: What the buffer's scales receive, if it has blocks.
        peak: The block's peak, which `scale` and `code` must wait for.
        before: The value that the buffer holds, if the store is to be skipped where it is equal.
    """

    buffer: str
    value: Node
    code: Node
    scale: Node | None
    peak: Node | None
    before: Node | None


@dataclass(frozen=True, eq=False)
class Body:
    """What the loop of a pass does for each weight.

    Attributes:
        decoded: For each value that is in memory, the graph that gives it from loads.
        seeds: The per-tensor values that the rounding noise adds to the pass's own.
        uses: How many other values each value is an operand of.
    """

    decoded: dict[Node, Node]
    stores: list[Store]
    reductions: list[Node]
    seeds: list[Node]
    uses: Counter[Node]

    @property
    def results(self) -> list[Node]:
        """The values that it stores or reduces."""
        reduced = [arg for node in self.reductions for arg in node.args]
        return [store.value for store in self.stores] + reduced

    @property
    def old_scales(self) -> list[Node]:
        """The loads of the block scales that it decodes with."""
        nodes = in_order(self.decoded.values())
        return [node for node in nodes if node.op is Leaf.LOAD and node.extent is Extent.BLOCK]


def lower(program: Program, pass_: Pass) -> Body:
    decoded = {node: _decoded(program, buffer) for node, buffer in pass_.loads.items()}
    index, seed = Node(Leaf.INDEX, kind=INT, extent=Extent.FIELD), program.rounding_seed
    noise = rounding_noise(Traced(index), Traced(seed)) if seed else None
    stores = [_store(program, name, value, pass_, noise) for name, value in pass_.stores.items()]
    added = in_order([*decoded.values(), *(store.code for store in stores)], known=program.index_of)
    uses = Counter(arg for node in (*program.nodes, *added) for arg in set(node.args))
    uses.update(node for _, node in program.assignments)
    seeds = [node for node in added if node.extent is Extent.SCALAR]
    return Body(decoded, stores, pass_.reductions, seeds, uses)


def _decoded(program: Program, buffer: str) -> Node:
    rounded = program.formats.get(buffer)
    kind = INT if rounded and rounded.code_dtype != torch.float16 else REAL
    loads = [Node(Leaf.LOAD, data=buffer, kind=kind, extent=Extent.FIELD)]
    if rounded and rounded.scale:
        loads.append(Node(Leaf.LOAD, data=scales_of(buffer), extent=Extent.BLOCK))
    return rounded.decode(*map(Traced, loads)).node if rounded else loads[0]


def _store(program: Program, buffer: str, value: Node, pass_: Pass, noise: Traced | None) -> Store:
    before, slot = None, program.slots.get(buffer)
    if slot and slot.skip_if_unchanged and program.is_separable:
        before = next((node for node, held in pass_.loads.items() if held == buffer), None)
    if not (rounded := program.formats.get(buffer)):
        return Store(buffer, value, value, None, None, before)
    peaks: list[Node] = []

    def block_peak(x: Traced) -> Traced:
        peaks.append(Node(Part.BLOCK_PEAK, (x.node,), extent=Extent.BLOCK))
        return Traced(peaks[0])

    code, scale = rounded.store(Traced(value), noise, block_peak)
    if scale is None:
        return Store(buffer, value, code.node, None, None, before)
    return Store(buffer, value, code.node, scale.node, peaks[0], before)
