"""The loops of one pass: over tensors, chunks, blocks and vectors."""

from collections.abc import Iterable
from functools import partial

from llvmlite import ir

from wolfling.engine.cpu.blocks import BlockBuffer
from wolfling.engine.cpu.fission import early_values
from wolfling.engine.cpu.reductions import Accumulator, Collector
from wolfling.engine.cpu.tables import ELEMENTS, LANES, KernelArgs, Tables, load_fields
from wolfling.engine.formats import BLOCK, scales_of
from wolfling.engine.layout import CHUNK, Layout
from wolfling.engine.lowering import Store
from wolfling.jit.function import Function
from wolfling.jit.values import F32, F64, I64, POINTER, Value, ceil_div, maximum, minimum, vector
from wolfling.ops.graph import Extent, Node, in_order
from wolfling.ops.rendering import Renderer
from wolfling.ops.table import MUL, Barrier, Leaf

_AHEAD = 2 * BLOCK  # Hardware prefetchers stop at each page, and idle while a block is encoded.

Known = dict[Node, Value]
"""The nodes whose values have been written so far."""


class Worker:
    """Writes `work(begin, end, args)`, which takes each chunk that starts in a range of entries."""

    is_serial = False
    prefetches = True

    def __init__(self, module: ir.Module, layout: Layout, number: int) -> None:
        self.f = f = Function(module, f"work{number}", I64, I64, POINTER)
        f.llvm.attributes.alignstack = 64  # A vector spilled across two cache lines is slow.
        self.layout, self.body = layout, layout.bodies[number]
        # Every other pass starts where the last one ended, on what is still in the cache.
        self.goes_backwards = number % 2 == 1
        real = ELEMENTS[layout.working]
        self.real = vector(real, LANES)
        kinds = {Extent.SCALAR: F64, Extent.BLOCK: real, Extent.FIELD: self.real}
        self.evaluate = Renderer(f, kinds, self.body.uses).evaluate

        self.accumulators: dict[Node, Accumulator] = {}  # Of the chunk that is being written,
        self.collectors: dict[Node, Collector] = {}
        self.blocks: dict[Store, BlockBuffer] = {}  # and of its block.
        self.early: Known = {}

        begin, end, pointer = f.args
        args = load_fields(f, pointer, KernelArgs)
        with f.loop(args.first, args.stop) as tensor:
            self.tables = Tables(f, layout, args, tensor)
            self.write_tensor(begin, end)
        f.finish(internal=True)

    # The loops

    def write_tensor(self, begin: Value, end: Value) -> None:
        f, tables = self.f, self.tables
        size, offset = tables.scalar("size").to(I64), tables.scalar("first entry").to(I64)
        first, stop = (
            ceil_div(minimum(maximum(bound - offset, 0), size), CHUNK) for bound in (begin, end)
        )
        with f.if_then(first < stop):
            self.addresses = {buffer: tables.address(buffer) for buffer in self.layout.dtypes}
            self.scalars = self.load_scalars()
            span = self.span()
            with f.loop(first, stop) as turn:
                chunk = first + stop - 1 - turn if self.goes_backwards else turn
                start = chunk * CHUNK
                self.write_chunk(chunk, start, minimum(start + span, size))

    def write_chunk(self, chunk: Value, start: Value, stop: Value) -> None:
        f, body = self.f, self.body
        for node in body.reductions:
            if node.op is Barrier.COLLECT:
                self.collectors[node] = Collector(self.tables, self.real.element, start, stop)
            else:
                self.accumulators[node] = Accumulator(f, node.op, self.real)

        early = early_values(body)
        if early or body.old_scales or any(store.scale for store in body.stores):
            with f.loop(start, stop, BLOCK) as self.block_start:
                self.write_block(minimum(self.block_start + BLOCK, stop), early)
        else:
            f.each_vector(start, stop, LANES, partial(self.write_vector, body.stores, self.scalars))

        for collector in self.collectors.values():
            collector.flush()
        for node, accumulator in self.accumulators.items():
            for part, value in enumerate(accumulator.result()):
                f.put(value.to(F64), self.tables.partial(chunk, node, part))

    def write_block(self, stop: Value, early: list[Node]) -> None:
        """Work out a block's values. Then scale and encode those that are stored in int8."""
        f, body, start = self.f, self.body, self.block_start
        known = dict(self.scalars)
        for node in body.old_scales:
            known[node] = f.get(self.addresses[node.data], F32, start // BLOCK).to(self.real)
        for node in early:
            memory = f.array(self.real.element, BLOCK)
            f.each_vector(start, stop, LANES, partial(self.write_early, node, memory, known))
            self.early[node] = memory

        scaled = [store for store in body.stores if store.scale]
        skippable = [store for store in scaled if store.before]
        for store in scaled:
            self.blocks[store] = BlockBuffer(f, self.real, partial(self.magnitude, store))
        # Encoding is integer work, beside which the weights' roots and divisions cost little. So
        # the other stores join its loop, unless the first loop would then repeat their work.
        can_wait = scaled and not (skippable or body.reductions)
        late = [store for store in body.stores if can_wait and not store.scale]
        first = [store for store in body.stores if store not in late]

        f.each_vector(start, stop, LANES, partial(self.write_vector, first, known))
        if always := [store for store in scaled if store not in skippable]:
            self.write_encoding(always, late, known, stop)
        for store in skippable:
            with f.if_then(self.blocks[store].has_changed.value):
                self.write_encoding([store], [], known, stop)

    def write_encoding(
        self, stores: list[Store], late: list[Store], known: Known, stop: Value
    ) -> None:
        """Store the scale and codes of the block of each of `stores`, and also store `late`."""
        f, start, scales = self.f, self.block_start, {}
        for store in stores:
            assert store.peak
            assert store.scale
            scales[store.peak] = self.blocks[store].peak(stop - start)
            scale = self.evaluate(store.scale, Extent.BLOCK, scales)
            f.put(scale.to(F32), self.addresses[scales_of(store.buffer)], start // BLOCK)
        operands = self.operands([store.code for store in stores], Extent.BLOCK)
        known = known | {node: self.evaluate(node, Extent.FIELD, scales) for node in operands}

        def encode(index: Value, mask: Value | None) -> None:
            values = known | {s.value: block.get(index - start) for s, block in self.blocks.items()}
            self.write_stores(late, values, index, mask)
            for store in stores:
                self.write_code(store, values, index, mask)

        f.each_vector(start, stop, LANES, encode)

    # One vector

    def write_early(
        self, node: Node, memory: Value, known: Known, index: Value, mask: Value | None
    ) -> None:
        self.f.put(self.field(node, dict(known), index, mask), memory, index - self.block_start)

    def write_vector(
        self, stores: list[Store], known: Known, index: Value, mask: Value | None
    ) -> None:
        known = dict(known)
        field = partial(self.field, known=known, index=index, mask=mask)
        for node, accumulator in self.accumulators.items():
            accumulator.add([field(arg) for arg in node.args], mask)
        for node, collector in self.collectors.items():
            collector.add(field(node.args[0]), field(node.args[1]), index, mask)
        self.write_stores(stores, known, index, mask)

    def write_stores(
        self, stores: list[Store], known: Known, index: Value, mask: Value | None
    ) -> None:
        field = partial(self.field, known=known, index=index, mask=mask)
        # Every load comes before any store, since a buffer may be both read and written.
        values = {store: field(store.value) for store in stores}
        differs = {s: (values[s] != field(s.before)).any() for s in stores if s.before}
        for store, value in values.items():
            if block := self.blocks.get(store):
                block.put(value, index - self.block_start, mask)
                if store.before:
                    block.has_changed.value |= differs[store]
            elif store.before:
                with self.f.if_then(differs[store]):
                    self.write_code(store, dict(known), index, mask)
            else:
                self.write_code(store, known, index, mask)

    def write_code(self, store: Store, known: Known, index: Value, mask: Value | None) -> None:
        code = self.field(store.code, known, index, mask).to(self.tables.element(store.buffer))
        self.f.put(code, self.addresses[store.buffer], index, mask)

    def field(self, node: Node, known: Known, index: Value, mask: Value | None) -> Value:
        """Return one vector of a node's values."""
        f = self.f

        def fetch(node: Node) -> Value | None:
            if node in self.early:
                return f.get(self.early[node], self.real, index - self.block_start)
            if node in self.body.decoded:
                return self.evaluate(self.body.decoded[node], Extent.FIELD, known, fetch)
            if node.op is Leaf.INDEX:
                return f.lane_numbers(LANES) + index
            if node.op is MUL and [arg.op for arg in node.args] == [Leaf.INDEX, Leaf.CONSTANT]:
                factor = node.args[1].data  # As in the rounding noise. One scalar product will do.
                return f.lane_numbers(LANES) * factor + index * factor
            if node.op is not Leaf.LOAD:
                return None
            address, element = self.addresses[node.data], self.tables.element(node.data)
            if self.prefetches:
                f.prefetch(f.at(address, element, index + _AHEAD))
            return f.get(address, vector(element, LANES), index, mask)

        return self.evaluate(node, Extent.FIELD, known, fetch)

    def magnitude(self, store: Store, value: Value) -> Value:
        """Return what a value counts for in its block's peak."""
        assert store.peak
        return self.evaluate(store.peak.args[0], Extent.FIELD, {store.value: value})

    # What is the same in each turn of a loop

    def load_scalars(self) -> Known:
        """Return the per-tensor values that the pass needs, each in every lane of a vector."""
        needed = self.operands([*self.body.results, *(s.code for s in self.body.stores)])
        return {node: self.evaluate(node, Extent.FIELD, {}, self.tables.scalar) for node in needed}

    def operands(self, nodes: list[Node], extent: Extent = Extent.SCALAR) -> Iterable[Node]:
        """Return the values of a narrower extent that go into the vectors of these nodes."""
        given = self.layout.scalars.keys() | self.body.decoded.keys()
        found = nodes + [arg for n in in_order(nodes, given) if n.is_field for arg in n.args]
        return dict.fromkeys(n for n in found if n.extent is extent and n.op is not Leaf.CONSTANT)

    def span(self) -> Value | int:
        """Return the entries of each chunk that matter: all, unless the pass is `ops.sample`."""
        match self.body.stores, self.body.reductions:
            case [], [Node(Barrier.COLLECT, (_, _, span))]:
                return minimum(self.tables.scalar(span).to(I64), CHUNK)
        return CHUNK
