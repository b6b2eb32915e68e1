"""A builder whose integers take Python's operators, as these kernels are mostly addressing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from wolfling.jit.builder import F32, F64, I16, I32, I64, POINTER, Builder, Register, vector
from wolfling.layers.job import Job


def _operator(emit: Callable[..., Register]) -> Callable[["Int", Any], "Int"]:
    def method(self: "Int", other: Any) -> "Int":
        b = self.builder
        kind = other.type if isinstance(getattr(other, "type", None), ir.VectorType) else self.type
        return Int(b, emit(b, b.convert(self, kind), b.convert(other, kind)))

    return method


def _comparison(sign: str) -> Callable[["Int", Any], "Int"]:
    return _operator(lambda b, x, y: b.icmp_signed(sign, x, y))


def _divide(b: Builder, x: Register, y: Register) -> Register:
    if not isinstance(x.type, ir.VectorType):
        return b.sdiv(x, y)
    doubles = vector(F64, x.type.count)  # Exact for 32 bits, and no processor divides int vectors.
    return b.fptosi(b.fdiv(b.sitofp(x, doubles), b.sitofp(y, doubles)), x.type)


class Int(ir.Value):
    """An integer or a vector of them. A scalar that meets a vector is repeated over its lanes."""

    def __init__(self, builder: Builder, value: Register) -> None:
        self.builder, self.type, self.get_reference = builder, value.type, value.get_reference

    __add__ = _operator(Builder.add)
    __sub__ = _operator(Builder.sub)
    __mul__ = _operator(Builder.mul)
    __and__ = _operator(Builder.and_)
    __or__ = _operator(Builder.or_)
    __xor__ = _operator(Builder.xor)
    __rshift__ = _operator(Builder.lshr)
    __floordiv__ = _operator(_divide)
    __lt__, __ge__, equals = map(_comparison, ("<", ">=", "=="))
    min = _operator(lambda b, x, y: b.intrinsic("smin", x.type, x, y))
    max = _operator(lambda b, x, y: b.intrinsic("smax", x.type, x, y))

    def __divmod__(self, other: Any) -> tuple["Int", "Int"]:
        quotient = self // other
        return quotient, self - quotient * other

    def lane(self, index: Any) -> "Int":
        b = self.builder
        return Int(b, b.sext(b.extract_element(self, b.convert(index, I32)), I64))


class Writer(Builder):
    """Writes a function whose first argument is the address of a `Job`."""

    def __init__(self, module: ir.Module, name: str, lanes: int, *args: ir.Type) -> None:
        super().__init__(module, name, POINTER, *args)
        self.lanes, self.floats, self.ints = lanes, vector(F32, lanes), vector(I32, lanes)
        self.job = Job._make(self.read(self.args[0], I64, i) for i in range(len(Job._fields)))
        self.arguments = [Int(self, arg) if arg.type == I64 else arg for arg in self.args[1:]]
        self.iota = Int(self, self.ints(list(range(lanes))))

    def finish(self) -> ir.Function:
        """End a function that only other kernels call."""
        self.ret_void()
        self.function.linkage = "internal"
        self.function.attributes.add("noinline")
        return self.function

    def run(self, function: ir.Function, *args: Any) -> None:
        """Call another function of the same job."""
        self.call(function, [self.args[0], *args])

    def read(self, pointer: Register, kind: ir.Type, index: Any = 0) -> Int:
        """Load a vector of integers, or one unsigned integer."""
        value = self.get(pointer, kind, index)
        return Int(self, value if isinstance(kind, ir.VectorType) else self.zext(value, I64))

    def read_several(self, pointer: Register, index: Int, count: int) -> list[Int]:
        """Load up to four 16-bit integers as one word. Every target is little-endian."""
        word = self.read(self.at(pointer, I16, index), ir.IntType(16 * count))
        return [(word >> 16 * i) & 0xFFFF for i in range(count)]

    def pointer(self, address: Int) -> Register:
        return self.inttoptr(address, POINTER)

    def floats_on(self, pointer: Register, count: Any) -> Register:
        return self.at(pointer, F32, count)

    @contextmanager
    def each(self, start: Any, stop: Any, step: int = 1) -> Iterator[Int]:
        with self.loop(start, self.convert(stop, I64), step) as index:
            yield Int(self, index)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Register]) -> Iterator[None]:
        test, body, done = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, done)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(done)

    def bits_of(self, mask: Register) -> Int:
        return Int(self, self.zext(self.bitcast(mask, ir.IntType(self.lanes)), I64))

    def holding(self, value: Register) -> Register:
        """Return a variable that starts at `value`. The optimiser keeps it in a register."""
        self.put(value, variable := self.variable(value.type))
        return variable

    def shuffle(self, x: Register, y: Register, lanes: Sequence[int]) -> Register:
        return self.shuffle_vector(x, y, vector(I32, len(lanes))(list(lanes)))

    def gather(self, pointer: Register, indices: Sequence[Int]) -> Register:
        """Load floats one by one, which is faster than the gather instruction on most cores."""
        result = vector(F32, len(indices))(ir.Undefined)
        for lane, index in enumerate(indices):
            result = self.insert_element(result, self.get(pointer, F32, index), I32(lane))
        return result

    def fma(self, x: Register, y: Register, variable: Register) -> None:
        self.put(self.intrinsic("fmuladd", x.type, x, y, self.get(variable, x.type)), variable)

    def bundles_of(self, cell: Int) -> tuple[Int, Int, Int]:
        """Return the first and last bundle, and the first nonzero, of a chunk of a block."""
        starts = self.pointer(self.job.starts)
        first, nonzero, last = (self.read(starts, I64, cell * 2 + i) for i in range(3))
        return first, last, nonzero
