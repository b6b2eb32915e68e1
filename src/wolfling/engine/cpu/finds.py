"""The list that `ops.collect` makes. Threads append whole chunks to it, in whatever order."""

from llvmlite import ir

from wolfling.engine.cpu.emitter import Emitter, Job
from wolfling.engine.layout import CHUNK
from wolfling.jit.builder import F64, I1, I32, I64, Register


class Finds:
    """One chunk's finds, which wait on the stack so that threads seldom meet at the list."""

    def __init__(self, emit: Emitter, element: ir.Type) -> None:
        self.emit, self.element = emit, element
        self.places, self.values = emit.variable(I32, CHUNK), emit.variable(element, CHUNK)
        self.count, self.pending = emit.variable(I64), emit.variable(I64)
        emit.put(I64(0), self.count)

    def add(self, found: Register, values: Register, first: Register) -> None:
        """Take the lanes that are `found` of a vector that starts at the entry `first`."""
        emit = self.emit
        lanes = emit.zext(emit.bitcast(found, ir.IntType(found.type.count)), I64)
        with emit.if_then(emit.compare("!=", lanes, 0), likely=False):
            emit.put(lanes, self.pending)
            start = emit.get(self.count, I64)
            emit.put(stop := emit.add(start, emit.ctpop(lanes)), self.count)
            with emit.loop(start, stop) as row:
                lane = emit.cttz(left := emit.get(self.pending, I64), I1(1))
                emit.put(emit.and_(left, emit.minus(left, 1)), self.pending)
                emit.put(emit.convert(emit.add(first, lane), I32), self.places, row)
                emit.put(emit.extract_element(values, lane), self.values, row)

    def flush(self) -> None:
        """Append them to the job's list, as far as there is room."""
        emit, count = self.emit, self.emit.get(self.count, I64)
        rows, capacity = emit.words[Job.FINDS], emit.words[Job.CAPACITY]
        first = emit.atomic_rmw("add", rows, count, "monotonic")
        with emit.loop(0, emit.minimum(count, emit.sub(capacity, first))) as row:
            own = emit.get(self.places, I32, row), emit.get(self.values, self.element, row)
            for column, cell in enumerate([emit.tensor, *own], 1):
                place = emit.multiply_add(emit.add(first, row), 3, column)
                emit.put(emit.convert(cell, F64), rows, place)
