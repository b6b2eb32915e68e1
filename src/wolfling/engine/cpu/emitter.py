"""Turns the operations of a traced graph into LLVM instructions on scalars or whole vectors.

The vectors are explicit and no fast-math flag is set. So every target vectorises, and a weight's
result does not depend on its place in the tensor.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from torch.fx import Node

from wolfling.engine.cpu import jit
from wolfling.engine.program import trace_function

LANES = 16
Register: TypeAlias = Any
"""An LLVM value, or a Python number that takes the type of whatever it meets."""

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64, POINTER = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.PointerType()

_ARITHMETIC = {
    operator.add: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", ""),
    operator.and_: ("", "and_"),
    operator.or_: ("", "or_"),
    operator.xor: ("", "xor"),
    operator.lshift: ("", "shl"),
    operator.rshift: ("", "ashr"),
}
_COMPARISONS = {operator.lt: "<", operator.gt: ">", operator.eq: "=="}


def vector(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


def element_of(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def shaped_like(kind: ir.Type, element: ir.Type) -> ir.Type:
    return vector(element, kind.count) if isinstance(kind, ir.VectorType) else element


def is_integer(value: Register) -> bool:
    return isinstance(element_of(value.type), ir.IntType)


class Emitter(ir.IRBuilder):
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
        self.cbranch(self.apply(operator.lt, index, stop), body, done)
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
        with self.if_then(self.apply(operator.lt, whole, stop), likely=False):
            body(whole, self.apply(operator.lt, self.lane_numbers(), self.sub(stop, whole)))

    def share_out(
        self, worker: ir.Function, count: Register, grain: Register, job: Register
    ) -> None:
        """Call `worker(begin, end, job)` on ranges that make up `count`, on torch's threads."""
        with self.if_else(self.apply(operator.eq, grain, 0)) as (alone, shared):
            with alone:
                self.call(worker, [I64(0), count, job])
            with shared:
                self.external(jit.PARALLEL_FOR, I32, I64(0), count, grain, worker, job)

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

    def prefetch(self, address: Register) -> None:
        """Ask for memory to be brought into the cache. Any address is safe."""
        read, keep, data = I32(0), I32(3), I32(1)
        self.intrinsic("prefetch", ir.VoidType(), address, read, keep, data, over=[POINTER])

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

    # Arithmetic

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

    def apply(self, target: Any, *args: Register) -> Register:
        """Emit one of Python's operators, or one of `wolfling.ops`' primitives."""
        if target in _ARITHMETIC:
            left, right = self.alike(*args)
            return getattr(self, _ARITHMETIC[target][is_integer(left)])(left, right)
        if target in _COMPARISONS:
            left, right = self.alike(*args)
            compare = self.icmp_signed if is_integer(left) else self.fcmp_ordered
            return compare(_COMPARISONS[target], left, right)
        return getattr(self, f"emit_{target.__name__}")(*args)

    def evaluate(
        self, node: Any, known: dict[Node, Register], fetch: Callable[[Node], Register]
    ) -> Register:
        """Emit `node` and all that it needs. `fetch` supplies a node's value, or gives None."""
        if not isinstance(node, Node):
            return node
        if node not in known:
            known[node] = fetch(node)
        if known[node] is None:
            fused = _as_multiply_add(node)
            args = [self.evaluate(arg, known, fetch) for arg in fused or node.args]
            known[node] = self.multiply_add(*args) if fused else self.apply(node.target, *args)
        return known[node]

    def inline(self, function: Any, *args: Register) -> Register:
        """Emit a function that is written in `wolfling.ops`."""
        inputs, output = trace_function(function, len(args))
        return self.evaluate(output, dict(zip(inputs, args, strict=True)), lambda node: None)

    def emit_neg(self, x: Register) -> Register:
        return self.neg(x) if is_integer(x) else self.fneg(x)

    def emit_abs(self, x: Register) -> Register:
        if is_integer(x):
            return self.intrinsic("abs", x.type, x, I1(0))
        return self.intrinsic("fabs", x.type, x)

    def emit_pow(self, x: Register, exponent: Register) -> Register:
        x, exponent = self.alike(x, exponent)
        return self.intrinsic("pow", x.type, x, exponent)

    def emit_sqrt(self, x: Register) -> Register:
        return self.intrinsic("sqrt", x.type, x)

    def emit_where(self, condition: Register, x: Register, otherwise: Register) -> Register:
        lanes = isinstance(condition.type, ir.VectorType)
        x, otherwise = self.alike(x, otherwise, default=vector(F32) if lanes else None)
        return self.select(self.convert(condition, shaped_like(x.type, I1)), x, otherwise)

    def emit_minimum(self, x: Register, bound: Register) -> Register:
        x, bound = self.alike(x, bound)
        return self.select(self.apply(operator.lt, bound, x), bound, x)

    def emit_maximum(self, x: Register, bound: Register) -> Register:
        """A NaN in `bound` is left out, here and in `emit_minimum`."""
        x, bound = self.alike(x, bound)
        return self.select(self.apply(operator.gt, bound, x), bound, x)

    def emit_sign(self, x: Register) -> Register:
        unit = self.intrinsic("copysign", x.type, self.convert(1, x.type), x)
        return self.emit_where(self.apply(operator.eq, x, 0), 0, unit)

    def emit_to_bits(self, x: Register) -> Register:
        return self.bitcast(self.convert(x, shaped_like(x.type, F32)), shaped_like(x.type, I32))

    def emit_from_bits(self, bits: Register) -> Register:
        return self.bitcast(bits, shaped_like(bits.type, F32))

    def emit_exp2(self, x: Register) -> Register:
        """A Taylor series on [−½, ½] times a power of two, as the C library's is not vectorised."""
        single = element_of(x.type) == F32
        integer, mantissa, bias, degree = (I32, 23, 127, 6) if single else (I64, 52, 1023, 13)
        x = self.emit_minimum(self.emit_maximum(x, -60), 60)  # Enough for every use: 1 + 2^x.
        shifter = (
            1.5 * 2.0**mantissa + bias
        )  # Adding it leaves the biased exponent in the low bits.
        shifted = self.apply(operator.add, x, shifter)
        rest = self.fsub(x, self.apply(operator.sub, shifted, shifter))
        terms = [math.log(2) ** power / math.factorial(power) for power in range(degree + 1)]
        series = terms.pop()
        for term in reversed(terms):
            series = self.multiply_add(rest, series, term)
        bits = self.bitcast(shifted, shaped_like(x.type, integer))
        return self.fmul(series, self.bitcast(self.apply(operator.lshift, bits, mantissa), x.type))

    def fold(self, merge: Callable[[Any, Any], Any], parts: list[Register]) -> list[Register]:
        """Reduce some vectors to scalars, by merging their halves again and again."""
        while half := parts[0].type.count // 2:
            halves = (vector(I32, half)(list(range(start, start + half))) for start in (0, half))
            parts = merge(*([self.shuffle_vector(x, x, lanes) for x in parts] for lanes in halves))
        return [self.extract_element(x, I32(0)) for x in parts]

    def multiply_add(self, x: Register, y: Register, addend: Register) -> Register:
        x, y, addend = self.alike(x, y, addend)
        if is_integer(x):
            return self.add(self.mul(x, y), addend)
        return self.intrinsic("fmuladd", x.type, x, y, addend)


def _as_multiply_add(node: Node) -> tuple[Any, ...]:
    """The three operands of a sum that is the only use of a product, or else nothing.

    Deciding this from the graph, not in LLVM, makes a value the same in every pass that needs it.
    """
    if node.target is operator.add:
        for product, addend in (node.args[::-1], node.args):
            if (
                isinstance(product, Node)
                and product.target is operator.mul
                and len(product.users) == 1
                and product.meta.get("field", True)
            ):
                return (*product.args, addend)
    return ()
