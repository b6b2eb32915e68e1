"""The numbers of generated code: scalars and vectors that take Python's operators.

`x * y + 1` writes two instructions into the function that `x` belongs to. Vectors are explicit and
no fast-math flag is set, so every target vectorises, and a result does not depend on its lane.

Operands of different types are brought to one, as torch does it. A Python number takes the type of
what it meets, and a scalar that of a vector. Otherwise a float beats an integer, and the wider
type wins. Integers are signed and wrap around.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

Operand: TypeAlias = Any
"""A `Value`, or a Python number."""

_FLOAT_BITS = {ir.HalfType: 16, ir.FloatType: 32, ir.DoubleType: 64}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # The least number that rounds to infinity.


def vector(element: ir.Type, lanes: int) -> ir.VectorType:
    return ir.VectorType(element, lanes)


def element_of(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def shaped_like(kind: ir.Type, element: ir.Type) -> ir.Type:
    """Return the type that has the lanes of `kind`, if any, and another element."""
    return vector(element, kind.count) if isinstance(kind, ir.VectorType) else element


def _arithmetic(on_integers: str, on_floats: str = "") -> tuple[Any, Any]:
    """Return an operator and its reflection, given the names of LLVM's instructions."""

    def forward(x: Operand, y: Operand) -> "Value":
        x, y = alike(x, y)
        instruction = on_integers if x.is_integer else on_floats
        if not instruction:
            raise TypeError(f"{on_integers or on_floats} does not take {x.type}")
        return Value(x.builder, getattr(x.builder, instruction)(x.llvm, y.llvm))

    return forward, lambda x, y: forward(y, x)


def _comparison(relation: str) -> Callable[["Value", Operand], "Value"]:
    """As in Python, only `!=` holds of a NaN."""

    def compare(x: Operand, y: Operand) -> "Value":
        x, y = alike(x, y)
        b = x.builder
        on_floats = b.fcmp_unordered if relation == "!=" else b.fcmp_ordered
        return Value(b, (b.icmp_signed if x.is_integer else on_floats)(relation, x.llvm, y.llvm))

    return compare


class Value:
    """A scalar, a vector or a pointer in a function that is being written."""

    __slots__ = ("builder", "llvm", "type")

    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value) -> None:
        self.builder, self.llvm, self.type = builder, llvm, llvm.type

    @property
    def element(self) -> ir.Type:
        return element_of(self.type)

    @property
    def is_vector(self) -> bool:
        return isinstance(self.type, ir.VectorType)

    @property
    def is_integer(self) -> bool:
        return isinstance(self.element, ir.IntType)

    @property
    def lanes(self) -> int:
        return self.type.count if self.is_vector else 1

    # Operators

    __add__, __radd__ = _arithmetic("add", "fadd")
    __sub__, __rsub__ = _arithmetic("sub", "fsub")
    __mul__, __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv")
    __and__, __rand__ = _arithmetic("and_")
    __or__, __ror__ = _arithmetic("or_")
    __xor__, __rxor__ = _arithmetic("xor")
    __lshift__, __rlshift__ = _arithmetic("shl")
    __rshift__, __rrshift__ = _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __floordiv__(self, divisor: Operand) -> "Value":
        """Divide integers that are not negative. A vector's must fit in 53 bits."""
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return self >> (divisor.bit_length() - 1)
        x, y = alike(self, divisor)
        if x.is_vector:  # No processor divides vectors of integers.
            return (x.to(F64) / y.to(F64)).to(x.element)
        return Value(x.builder, x.builder.sdiv(x.llvm, y.llvm))

    def __rfloordiv__(self, dividend: Operand) -> "Value":
        return constant(self.builder, dividend, self.type) // self

    def __divmod__(self, divisor: Operand) -> tuple["Value", "Value"]:
        quotient = self // divisor
        return quotient, self - quotient * divisor

    def __mod__(self, divisor: Operand) -> "Value":
        return divmod(self, divisor)[1]

    def __rmod__(self, dividend: Operand) -> "Value":
        return dividend - dividend // self * self

    def __rdivmod__(self, dividend: Operand) -> tuple["Value", "Value"]:
        return divmod(constant(self.builder, dividend, self.type), self)

    def __neg__(self) -> "Value":
        b = self.builder
        return Value(b, b.sub(self.type(None), self.llvm) if self.is_integer else b.fneg(self.llvm))

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        if self.is_integer:
            return intrinsic("abs", self.type, self, constant(self.builder, 0, I1))
        return self.math("fabs")

    def __bool__(self) -> NoReturn:
        raise TypeError("A value is not known until the code runs: use if_then, where, & or |.")

    def math(self, name: str, *others: Operand) -> "Value":
        """Apply a function that LLVM has, such as `sqrt`, `floor`, `pow` or `ctpop`."""
        operands = alike(self, *others)
        return intrinsic(name, operands[0].type, *operands)

    def trailing_zeros(self) -> "Value":
        return intrinsic("cttz", self.type, self, constant(self.builder, 0, I1))

    # Types

    def to(self, kind: ir.Type) -> "Value":
        """Convert each lane. Given a vector type, a scalar is also repeated over its lanes."""
        if kind is self.type:
            return self
        b, value = self.builder, self._with_element(element_of(kind))
        if value.is_vector or not isinstance(kind, ir.VectorType):
            return value
        first = b.insert_element(kind(ir.Undefined), value.llvm, I32(0))
        return Value(b, b.shuffle_vector(first, first, shaped_like(kind, I32)(None)))

    def _with_element(self, element: ir.Type) -> "Value":
        b, have = self.builder, self.element
        if have == element:
            return self
        if element == I1:
            return self != 0
        if have == POINTER or element == POINTER:
            cast = b.ptrtoint if have == POINTER else b.inttoptr
        elif self.is_integer and isinstance(element, ir.IntType):
            cast = b.zext if have == I1 else b.sext if have.width < element.width else b.trunc
        elif self.is_integer:
            cast = b.uitofp if have == I1 else b.sitofp
        elif isinstance(element, ir.IntType):
            cast = b.fptosi
        else:
            cast = b.fpext if _rank(have) < _rank(element) else b.fptrunc
        return Value(b, cast(self.llvm, shaped_like(self.type, element)))

    def unsigned(self, element: ir.Type = I64) -> "Value":
        """Widen an integer that has no sign."""
        return Value(self.builder, self.builder.zext(self.llvm, shaped_like(self.type, element)))

    def view(self, kind: ir.Type) -> "Value":
        """Read the same bits as another type of the same size."""
        return Value(self.builder, self.builder.bitcast(self.llvm, kind))

    # Lanes

    def lane(self, index: Operand) -> "Value":
        position = convert(self.builder, index, I32).llvm
        return Value(self.builder, self.builder.extract_element(self.llvm, position))

    def with_lane(self, index: Operand, value: Operand) -> "Value":
        b = self.builder
        new, position = convert(b, value, self.element), convert(b, index, I32)
        return Value(b, b.insert_element(self.llvm, new.llvm, position.llvm))

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Pick lanes by number. Those of `other` follow this vector's."""
        numbers = list(lanes)
        second, mask = self if other is None else other, vector(I32, len(numbers))(numbers)
        return Value(self.builder, self.builder.shuffle_vector(self.llvm, second.llvm, mask))

    def any(self) -> "Value":
        return intrinsic("vector.reduce.or", I1, self)

    def bitmask(self) -> "Value":
        """Return a vector of booleans as an int64, with lane 0 in its lowest bit."""
        return self.view(ir.IntType(self.lanes)).unsigned()


def constant(builder: ir.IRBuilder, number: Any, kind: ir.Type) -> Value:
    """Return a Python number in every lane, or a list of them with one for each lane."""
    if isinstance(number, list):
        return Value(builder, kind(number))
    element = element_of(kind)
    if isinstance(element, ir.IntType):
        number = int(number)
    elif element == F32 and abs(number) >= _FLOAT32_OVERFLOW:
        number = math.copysign(math.inf, number)
    return Value(builder, element(number)).to(kind)


def convert(builder: ir.IRBuilder, operand: Operand, kind: ir.Type) -> Value:
    return operand.to(kind) if isinstance(operand, Value) else constant(builder, operand, kind)


def alike(*operands: Operand) -> list[Value]:
    """Bring operands to one type. At least one must be a `Value`."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    deciding = [value for value in values if value.is_vector] or values
    kind = max((value.type for value in deciding), key=_rank)
    if isinstance(element_of(kind), ir.IntType):
        floats = [value.element for value in values if not value.is_integer]
        if floats or any(isinstance(operand, float) for operand in operands):
            kind = shaped_like(kind, floats[0] if floats else F32)
    return [convert(values[0].builder, operand, kind) for operand in operands]


def _rank(kind: ir.Type) -> tuple[bool, int]:
    element = element_of(kind)
    if isinstance(element, ir.IntType):
        return False, element.width
    return True, _FLOAT_BITS.get(type(element), 0)


def _are_numbers(*operands: Operand) -> bool:
    return not any(isinstance(operand, Value) for operand in operands)


# These also take Python's numbers alone, so a size may be known now or only when the code runs.


def where(condition: Operand, x: Operand, otherwise: Operand) -> Operand:
    """Choose in each lane. Two Python numbers give float32 or int64."""
    if _are_numbers(condition):
        return x if condition else otherwise
    b = condition.builder
    if _are_numbers(x, otherwise):
        x = constant(b, x, I64 if isinstance(x + otherwise, int) else F32)
    x, otherwise = alike(x, otherwise)
    if condition.is_vector:
        x, otherwise = (one.to(shaped_like(condition.type, x.element)) for one in (x, otherwise))
    return Value(b, b.select(condition.to(I1).llvm, x.llvm, otherwise.llvm))


def minimum(x: Operand, bound: Operand) -> Operand:
    """A NaN in `x` is kept and one in `bound` is left out, here and in `maximum`."""
    if not _are_numbers(x, bound):
        x, bound = alike(x, bound)
    return where(bound < x, bound, x)


def maximum(x: Operand, bound: Operand) -> Operand:
    if not _are_numbers(x, bound):
        x, bound = alike(x, bound)
    return where(bound > x, bound, x)


def fma(x: Operand, y: Operand, addend: Operand) -> Operand:
    """`x·y + addend`, with one rounding where the processor can."""
    if not _are_numbers(x, y, addend):
        x, y, addend = alike(x, y, addend)
        if not x.is_integer:
            return intrinsic("fmuladd", x.type, x, y, addend)
    return x * y + addend


def ceil_div(count: Operand, size: Operand) -> Operand:
    return (count + (size - 1)) // size


def fold(merge: Callable[[list[Value], list[Value]], Any], parts: list[Value]) -> list[Value]:
    """Reduce some vectors to scalars, by merging their halves again and again."""
    while half := parts[0].lanes // 2:
        low, high = ([x.shuffle(range(start, start + half)) for x in parts] for start in (0, half))
        parts = merge(low, high)
    return [x.lane(0) for x in parts]


def intrinsic(
    name: str, returns: ir.Type, *args: Value, over: list[ir.Type] | None = None
) -> Value:
    """Call `llvm.<name>`, overloaded `over` some types: by default its first argument's."""
    suffixes = [
        f"v{kind.count}{kind.element.intrinsic_name}"
        if isinstance(kind, ir.VectorType)
        else kind.intrinsic_name
        for kind in ([args[0].type] if over is None else over)
    ]
    return external(args[0].builder, ".".join(["llvm", name, *suffixes]), returns, *args)


def external(builder: ir.IRBuilder, name: str, returns: ir.Type, *args: Value) -> Value:
    """Call a function by its name, which is declared if the module does not have it."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(returns, [arg.type for arg in args])
        function = ir.Function(builder.module, signature, name)
    return Value(builder, builder.call(function, [arg.llvm for arg in args]))
