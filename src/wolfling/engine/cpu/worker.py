"""The loops of one pass: over tensors, chunks, blocks and vectors."""

from functools import partial

from llvmlite import ir

from wolfling.engine.cpu.emitter import Emitter, Job
from wolfling.engine.cpu.finds import Finds
from wolfling.engine.cpu.fission import early_values
from wolfling.engine.cpu.reductions import Accumulator
from wolfling.engine.cpu.waiting import Waiting
from wolfling.engine.formats import BLOCK, scales_of
from wolfling.engine.layout import CHUNK, Layout
from wolfling.engine.lowering import Store
from wolfling.jit.builder import F32, F64, I1, I64, Register, vector
from wolfling.ops.graph import Extent, Node, in_order
from wolfling.ops.table import REAL, Barrier, Leaf

_AHEAD = 2 * BLOCK  # Hardware prefetchers stop at each page, and idle while a block is encoded.

Known = dict[Node, Register]


class Worker(Emitter):
    """`work(begin, end, job)`: every chunk that starts in a range of the entries."""

    is_serial = False
    prefetches = True

    def __init__(self, module: ir.Module, layout: Layout, number: int) -> None:
        super().__init__(module, f"work{number}", layout, I64, I64)
        self.sweep, self.body = layout.passes[number], layout.loops[number]
        self.uses, self.real = self.body.uses, self.type_of(REAL, Extent.FIELD)
        # Every other pass starts where the last one ended, on what is still in the cache.
        self.backwards = number % 2
        self.waiting = {s: Waiting(self, self.real) for s in self.body.stores if s.scale}
        self.skippable = [store for store in self.waiting if store.before]
        # Encoding is integer work, beside which the weights' roots and divisions cost little. So
        # the other stores wait for it too, unless the first loop would then repeat their work.
        can_wait = self.waiting and not (self.skippable or self.sweep.reductions)
        self.late = [store for store in self.body.stores if can_wait and not store.scale]
        outputs = [store.value for store in self.body.stores]
        outputs += [arg for node in self.sweep.reductions for arg in node.args]
        self.early = {
            n: self.variable(self.real.element, BLOCK) for n in early_values(self.body, outputs)
        }
        self.ready: dict[Node, Register] = {}
        loads = in_order(self.body.decoded.values())
        self.old_scales = [n for n in loads if n.op is Leaf.LOAD and n.extent is Extent.BLOCK]
        with self.loop(self.words[Job.FIRST], self.words[Job.LAST]) as self.tensor:
            self.emit_tensor(*self.args[:2])
        self.ret_void()

    def emit_tensor(self, begin: Register, end: Register) -> None:
        size, first = self.whole_number("size"), self.whole_number("first entry")
        chunks = [
            self.chunks_before(self.minimum(self.maximum(self.sub(bound, first), 0), size))
            for bound in (begin, end)
        ]
        with self.if_then(self.compare("<", *chunks)):
            self.addresses = {buffer: self.word(buffer) for buffer in self.layout.dtypes}
            self.scalars = {key: self.get(self.scalar(key), F64) for key in self.layout.scalars}
            span = self.span()
            with self.loop(*chunks) as chunk:
                if self.backwards:
                    chunk = self.sub(self.add(*chunks), self.add(chunk, I64(1)))
                start = self.mul(chunk, I64(CHUNK))
                self.emit_chunk(chunk, start, self.minimum(self.add(start, span), size))

    def span(self) -> Register:
        """The entries of each chunk that matter: all, unless the pass only takes a sample."""
        first, *others = [*self.sweep.reductions, *self.sweep.stores.values()]
        if others or first.op is not Barrier.COLLECT or len(first.args) < 3:
            return I64(CHUNK)
        return self.minimum(self.convert(self.scalars[first.args[2]], I64), CHUNK)

    def emit_chunk(self, chunk: Register, start: Register, stop: Register) -> None:
        lists = (node for node in self.sweep.reductions if node.op is Barrier.COLLECT)
        self.finds = {node: Finds(self, self.real.element) for node in lists}
        sums = (node for node in self.sweep.reductions if node not in self.finds)
        self.totals = {node: Accumulator(self, node.op, self.real) for node in sums}
        if self.waiting or self.old_scales or self.early:
            with self.loop(start, stop, BLOCK) as self.block_start:
                self.emit_block(self.minimum(self.add(self.block_start, I64(BLOCK)), stop))
        else:
            self.each_vector(start, stop, partial(self.emit_entries, {}))
        for finds in self.finds.values():
            finds.flush()
        for node, total in self.totals.items():
            for part, value in enumerate(total.folded()):
                self.put(self.convert(value, F64), self.partial(chunk, node, part))

    def emit_block(self, stop: Register) -> None:
        block = self.udiv(self.block_start, I64(BLOCK))
        scales = {node: self.get(self.addresses[node.data], F32, block) for node in self.old_scales}
        for waiting in self.waiting.values():
            waiting.clear()
        for node, memory in self.early.items():
            self.each_vector(self.block_start, stop, partial(self.emit_early, node, scales))
            self.ready[node] = memory
        self.each_vector(self.block_start, stop, partial(self.emit_entries, scales))
        always = [store for store in self.waiting if store not in self.skippable]
        self.emit_codes(always, block, stop, self.late, scales)
        for store in self.skippable:
            with self.if_then(self.get(self.waiting[store].changed, I1)):
                self.emit_codes([store], block, stop, [], {})

    def emit_codes(
        self, stores: list[Store], block: Register, stop: Register, late: list[Store], old: Known
    ) -> None:
        """Scale and store the block that is waiting for each of `stores`, and also emit `late`."""
        scales = dict(old)
        for store in stores:
            assert store.peak
            assert store.scale
            length = self.sub(stop, self.block_start)
            scales[store.peak] = self.waiting[store].peak(length, partial(self.size_of, store))
            scale = self.evaluate(store.scale, Extent.BLOCK, scales, lambda node: None)
            self.put(self.convert(scale, F32), self.addresses[scales_of(store.buffer)], block)

        def encode(index: Register, mask: Register) -> None:
            place = self.sub(index, self.block_start)
            known = scales | {store.value: one.at(place) for store, one in self.waiting.items()}
            self.emit_stores(late, known, index, mask)
            for store in stores:
                self.write(store, self.field(store.code, known, index, mask), index, mask)

        self.each_vector(self.block_start, stop, encode)

    def size_of(self, store: Store, value: Register) -> Register:
        """Emit what a value counts for in its block's peak."""
        assert store.peak
        return self.evaluate(store.peak.args[0], Extent.FIELD, {store.value: value}, lambda _: None)

    def emit_early(self, node: Node, scales: Known, index: Register, mask: Register) -> None:
        value = self.field(node, dict(scales), index, mask)
        self.put(value, self.early[node], self.sub(index, self.block_start))

    def emit_entries(self, scales: Known, index: Register, mask: Register) -> None:
        known = dict(scales)
        field = partial(self.field, known=known, index=index, mask=mask)
        for node in self.sweep.reductions:
            if node in self.finds:
                found = field(node.args[0])
                found = found if mask is None else self.and_(found, mask)
                self.finds[node].add(found, field(node.args[1]), index)
            else:
                self.totals[node].add([field(arg) for arg in node.args], mask)
        self.emit_stores([s for s in self.body.stores if s not in self.late], known, index, mask)

    def emit_stores(
        self, stores: list[Store], known: Known, index: Register, mask: Register
    ) -> None:
        field = partial(self.field, known=known, index=index, mask=mask)
        # Every load comes before any store, since a buffer may be both read and written.
        values = {store: field(store.value) for store in stores}
        before = {store: field(store.before) for store in stores if store.before}
        for store, value in values.items():
            differs = I1(1)
            if store in before:
                differs = self.any_lane(self.compare("!=", value, before[store]))
            if waiting := self.waiting.get(store):
                waiting.note_change(differs)
                place = self.sub(index, self.block_start)
                waiting.add(value, self.size_of(store, value), place, mask)
            else:
                with self.if_then(differs):
                    code = self.field(store.code, {store.value: value}, index, mask)
                    self.write(store, code, index, mask)

    def field(self, node: Node, known: Known, index: Register, mask: Register) -> Register:
        """Emit one vector of a node's values."""

        def fetch(node: Node) -> Register | None:
            if node in self.ready:
                return self.get(self.ready[node], self.real, self.sub(index, self.block_start))
            if node in self.body.decoded:
                return self.evaluate(self.body.decoded[node], Extent.FIELD, known, fetch)
            if node.op is Leaf.INDEX:
                return self.plus(self.lane_numbers(), index)
            if node.op is not Leaf.LOAD:
                return self.scalars.get(node)
            address, element = self.addresses[node.data], self.element(node.data)
            if self.prefetches:
                self.prefetch(self.at(address, element, self.add(index, I64(_AHEAD))))
            return self.get(address, vector(element), index, mask)

        return self.evaluate(node, Extent.FIELD, known, fetch)

    def write(self, store: Store, code: Register, index: Register, mask: Register) -> None:
        code = self.convert(code, vector(self.element(store.buffer)))
        self.put(code, self.addresses[store.buffer], index, mask)

    def any_lane(self, lanes: Register) -> Register:
        return self.intrinsic("vector.reduce.or", I1, lanes)
