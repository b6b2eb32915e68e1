"""The loops of one pass: over tensors, chunks, blocks and vectors."""

import operator
from typing import Any

from llvmlite import ir
from torch.fx import Node

from wolfling import ops
from wolfling.engine import formats
from wolfling.engine.cpu.reductions import Accumulator
from wolfling.engine.cpu.tables import ELEMENTS, Job, TableReader
from wolfling.engine.formats import BLOCK
from wolfling.engine.layout import CHUNK, Layout
from wolfling.engine.passes import Pass
from wolfling.engine.program import is_field
from wolfling.jit.builder import F32, F64, I1, I8, I16, I32, I64, Register, vector

_AHEAD = 2 * BLOCK  # Hardware prefetchers stop at each page, and idle while a block is encoded.


class Worker(TableReader):
    """`work(begin, end, job)`: every chunk that starts in a range of the entries."""

    def __init__(self, module: ir.Module, name: str, layout: Layout, sweep: Pass) -> None:
        super().__init__(module, name, layout, I64, I64)
        self.sweep, self.real = sweep, vector(ELEMENTS[layout.working])
        self.formats = self.program.formats
        # Every other pass starts where the last one ended, on what is still in the cache.
        self.backwards = layout.passes.index(sweep) % 2
        # A block's scale depends on all of its values, so they wait here until it is known.
        self.waiting = {
            place: (self.variable(F32, BLOCK), self.variable(vector(F32)))
            for place in sweep.stores
            if f"{place}_scale" in layout.places
        }
        slots = self.program.slots.items()
        self.steady = {place for place, slot in slots if slot.steady and self.program.separable}
        # Whether this block has changed each steady place that waits.
        self.changed = {place: self.variable(I1) for place in self.waiting if place in self.steady}
        with self.loop(0, self.words[Job.TENSORS]) as self.tensor:
            self.emit_tensor(*self.args[:2])
        self.ret_void()

    def emit_tensor(self, begin: Register, end: Register) -> None:
        count, first = self.cell("count"), self.cell("first entry")
        chunks = [
            self.chunks_before(self.inline(ops.clamp, self.sub(bound, first), 0, count))
            for bound in (begin, end)
        ]
        with self.if_then(self.apply(operator.lt, *chunks)):
            self.addresses = {place: self.cell(place) for place in self.layout.places}
            self.scalars = {node: self.get(self.scalar(node), F64) for node in self.layout.scalars}
            with self.loop(*chunks) as chunk:
                if self.backwards:
                    chunk = self.sub(self.add(*chunks), self.add(chunk, I64(1)))
                start = self.mul(chunk, I64(CHUNK))
                self.emit_chunk(chunk, start, self.minimum(self.add(start, I64(CHUNK)), count))

    def emit_chunk(self, chunk: Register, start: Register, stop: Register) -> None:
        self.totals = {n: Accumulator(self, n.target, self.real) for n in self.sweep.reductions}
        if any(small.scale for small in self.formats.values()):
            with self.loop(start, stop, BLOCK) as first:
                self.emit_block(first, self.minimum(self.add(first, I64(BLOCK)), stop))
        else:
            self.each_vector(start, stop, self.emit_entries)
        for node, total in self.totals.items():
            for part, value in enumerate(total.folded()):
                self.put(self.convert(value, F64), self.partial(chunk, node, part))

    def emit_block(self, start: Register, stop: Register) -> None:
        block = self.udiv(start, I64(BLOCK))
        self.block_start = start
        self.scales = {
            place: self.get(self.addresses[f"{place}_scale"], F32, block)
            for place, small in self.formats.items()
            if small.scale
        }
        for _, peak in self.waiting.values():
            self.put(vector(F32)(None), peak)
        for flag in self.changed.values():
            self.put(I1(0), flag)
        self.each_vector(start, stop, self.emit_entries)
        self.emit_codes([place for place in self.waiting if place not in self.changed], block, stop)
        for place, flag in self.changed.items():
            with self.if_then(self.get(flag, I1)):
                self.emit_codes([place], block, stop)

    def emit_codes(self, places: list[str], block: Register, stop: Register) -> None:
        """Scale and store the block that is waiting for each of these places."""
        start = self.block_start
        for place in places:
            peak = self.get(self.waiting[place][1], vector(F32))
            (largest,) = self.fold(lambda a, b: [self.maximum(*a, *b)], [peak])
            self.scales[place] = self.inline(self.formats[place].scale, largest)
            self.put(self.scales[place], self.addresses[f"{place}_scale"], block)

        def encode(index: Register, mask: Register) -> None:
            for place in places:
                value = self.get(self.waiting[place][0], vector(F32), self.sub(index, start))
                self.write(place, value, index, mask, self.scales[place])

        self.each_vector(start, stop, encode)

    def emit_entries(self, index: Register, mask: Register) -> None:
        def fetch(node: Node) -> Register:
            if node in self.sweep.loads:
                return self.read(self.sweep.loads[node], index, mask)
            return None if is_field(node) else self.scalars[node]

        known: dict[Node, Register] = {}

        def value_of(node: Any) -> Register:
            return self.convert(self.evaluate(node, known, fetch), self.real)

        for node, total in self.totals.items():
            total.add([value_of(arg) for arg in node.args], mask)
        # Every load comes before any store, since a place may be both read and written.
        for place, value in [(place, value_of(node)) for place, node in self.sweep.stores.items()]:
            differs = I1(1)
            if place in self.steady:
                lanes = self.fcmp_unordered("!=", value, value_of(self.program.inputs[place]))
                differs = self.intrinsic("vector.reduce.or", I1, lanes)
            if place in self.changed:
                self.put(self.or_(self.get(self.changed[place], I1), differs), self.changed[place])
            if place in self.waiting:
                values, peak = self.waiting[place]
                value = self.convert(value, vector(F32))
                self.put(value, values, self.sub(index, self.block_start))
                magnitude = self.inline(formats.finite_magnitude, value)
                magnitude = magnitude if mask is None else self.where(mask, magnitude, 0)
                self.put(self.maximum(self.get(peak, vector(F32)), magnitude), peak)
            else:
                with self.if_then(differs):
                    self.write(place, value, index, mask)

    def read(self, place: str, index: Register, mask: Register) -> Register:
        element = self.element(place)
        value = self.get(self.addresses[place], vector(element), index, mask)
        self.prefetch(self.at(self.addresses[place], element, self.add(index, I64(_AHEAD))))
        if element == I16:
            value = self.from_bits(self.apply(operator.lshift, self.zext(value, vector(I32)), 16))
        elif element == I8:
            decode = self.formats[place].decode
            value = self.inline(decode, self.convert(value, vector(I32)), self.scales[place])
        return self.convert(value, self.real)

    def write(
        self, place: str, value: Register, index: Register, mask: Register, *scale: Register
    ) -> None:
        element = self.element(place)
        if small := self.formats.get(place):
            step = self.scalars[dict(self.program.assignments)["step"]]
            step = self.and_(self.trunc(self.convert(step, I64), I32), I32(2**31 - 1))
            indices = self.apply(operator.add, self.lane_numbers(), index)
            noise = self.inline(formats.noise, indices, step)
            value = self.inline(small.encode, self.convert(value, vector(F32)), noise, *scale)
        if element == I16:
            value = self.apply(operator.rshift, self.to_bits(value), 16)
        self.put(self.convert(value, vector(element)), self.addresses[place], index, mask)
