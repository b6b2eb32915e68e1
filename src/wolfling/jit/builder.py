"""Writes the control flow and memory accesses of a function, on scalars or whole vectors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from wolfling.jit import threads

LANES = 16
Register: TypeAlias = Any
"""An LLVM value, or a Python number that takes the type of whatever it meets."""

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64, POINTER = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.PointerType()


def vector(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


def element_of(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def shaped_like(kind: ir.Type, element: ir.Type) -> ir.Type:
    return vector(element, kind.count) if isinstance(kind, ir.VectorType) else element


def is_integer(value: Register) -> bool:
    return isinstance(element_of(value.type), ir.IntType)


class Builder(ir.IRBuilder):
    """Writes the body of one function."""

    def __init__(self, module: ir.Module, name: str, *args: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), args), name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.args = function.args

    # Control flow and memory

    def variable(self, kind: ir.Type, count: int | None = None) -> Register:
        with self.goto_entry_block():
            memory = self.alloca(kind, count)
        memory.type = POINTER
        return memory

    @contextmanager
    def loop(self, start: Register, stop: Register, stride: int = 1) -> Iterator[Register]:
        before, (test, body, done) = self.block, (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        index = self.phi(I64)
        index.add_incoming(self.convert(start, I64), before)
        self.cbranch(self.compare("<", index, stop), body, done)
        self.position_at_end(body)
        yield index
        index.add_incoming(self.add(index, I64(stride)), self.block)
        self.branch(test)
        self.position_at_end(done)

    def each_vector(
        self, start: Register, stop: Register, body: Callable[[Register, Register | None], None]
    ) -> None:
        """Emit `body(index, mask)` for the whole vectors of a range, then masked for the rest."""
        whole = self.sub(stop, self.and_(self.sub(stop, start), I64(LANES - 1)))
        with self.loop(start, whole, LANES) as index:
            body(index, None)
        with self.if_then(self.compare("<", whole, stop), likely=False):
            body(whole, self.compare("<", self.lane_numbers(), self.sub(stop, whole)))

    def share_out(
        self, worker: ir.Function, count: Register, grain: Register, job: Register
    ) -> None:
        """Call `worker(begin, end, job)` on ranges that make up `count`, on torch's threads."""
        if not threads.have_pool():
            self.call(worker, [I64(0), count, job])
            return
        with self.if_else(self.compare("==", grain, 0)) as (alone, shared):
            with alone:
                self.call(worker, [I64(0), count, job])
            with shared:
                self.external(threads.PARALLEL_FOR, I32, I64(0), count, grain, worker, job)

    def lane_numbers(self) -> Register:
        return vector(I32)(list(range(LANES)))

    def at(self, pointer: Register, kind: ir.Type, index: Register) -> Register:
        return self.gep(pointer, [self.convert(index, I64)], source_etype=element_of(kind))

    def get(
        self, pointer: Register, kind: ir.Type, index: Register = 0, mask: Register = None
    ) -> Register:
        """Load a number or vector. Lanes outside `mask` touch no memory and are zero."""
        address = self.at(pointer, kind, index)
        if mask is None:
            return self.load(address, typ=kind, align=1)
        return self.intrinsic(
            "masked.load", kind, address, I32(1), mask, kind(None), over=[kind, POINTER]
        )

    def put(
        self, value: Register, pointer: Register, index: Register = 0, mask: Register = None
    ) -> None:
        address = self.at(pointer, value.type, index)
        if mask is None:
            self.store(value, address, align=1)
        else:
            over = [value.type, POINTER]
            self.intrinsic("masked.store", ir.VoidType(), value, address, I32(1), mask, over=over)

    def prefetch(self, address: Register, write: bool = False) -> None:
        """Ask for memory to be brought into the cache. Any address is safe."""
        access, keep, data = I32(int(write)), I32(3), I32(1)
        self.intrinsic("prefetch", ir.VoidType(), address, access, keep, data, over=[POINTER])

    def intrinsic(
        self, name: str, returns: ir.Type, *args: Register, over: list[ir.Type] | None = None
    ) -> Register:
        """Call `llvm.<name>`, overloaded `over` some types: by default its first argument's."""
        suffixes = [
            f"v{kind.count}{kind.element.intrinsic_name}"
            if isinstance(kind, ir.VectorType)
            else kind.intrinsic_name
            for kind in over or [args[0].type]
        ]
        return self.external(".".join(["llvm", name, *suffixes]), returns, *args)

    def external(self, name: str, returns: ir.Type, *args: Register) -> Register:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, args)

    # Types

    def convert(self, value: Register, kind: ir.Type) -> Register:
        """Make a constant, change a value's element type, or repeat a scalar over the lanes."""
        element = element_of(kind)
        if not isinstance(value, ir.Value):
            value = element(value)
        have, target = element_of(value.type), shaped_like(value.type, element)
        if have != element:
            if is_integer(value) and isinstance(element, ir.IntType):
                value = (self.sext if have.width < element.width else self.trunc)(value, target)
            elif is_integer(value):
                value = (self.uitofp if have == I1 else self.sitofp)(value, target)
            elif element == I1:
                value = self.fcmp_unordered("!=", value, value.type(None))
            elif isinstance(element, ir.IntType):
                value = self.fptosi(value, target)
            else:
                value = (self.fpext if have == F16 or element == F64 else self.fptrunc)(
                    value, target
                )
        if value.type == kind:
            return value
        first = self.insert_element(kind(ir.Undefined), value, I32(0))
        return self.shuffle_vector(first, first, shaped_like(kind, I32)(None))

    def alike(self, *values: Register, default: ir.Type | None = None) -> list[Register]:
        """Bring operands to one type. A vector decides it, as a tensor does against a scalar."""
        kinds = [value.type for value in values if isinstance(value, ir.Value)]
        vectors = [kind for kind in kinds if isinstance(kind, ir.VectorType)]
        kind = (vectors or ([default] if default else kinds) or [F64])[0]
        return [self.convert(value, kind) for value in values]

    def compare(self, relation: str, x: Register, y: Register) -> Register:
        """Emit `x < y` or the like. As in Python, only `!=` holds of a NaN."""
        x, y = self.alike(x, y)
        if is_integer(x):
            return self.icmp_signed(relation, x, y)
        return (self.fcmp_unordered if relation == "!=" else self.fcmp_ordered)(relation, x, y)

    def fold(self, merge: Callable[[Any, Any], Any], parts: list[Register]) -> list[Register]:
        """Reduce some vectors to scalars, by merging their halves again and again."""
        while half := parts[0].type.count // 2:
            halves = (vector(I32, half)(list(range(start, start + half))) for start in (0, half))
            parts = merge(*([self.shuffle_vector(x, x, lanes) for x in parts] for lanes in halves))
        return [self.extract_element(x, I32(0)) for x in parts]
