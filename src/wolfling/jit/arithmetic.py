"""Arithmetic on scalars or whole vectors, of integers or floats.

The vectors are explicit and no fast-math flag is set. So every target vectorises, and an entry's
result does not depend on its place in the tensor.
"""

import math

from llvmlite import ir

from wolfling.jit.builder import (
    F32,
    I1,
    I32,
    I64,
    Builder,
    Register,
    element_of,
    is_integer,
    shaped_like,
    vector,
)


class Arithmetic(Builder):
    """A builder whose operations take any mix of vectors, scalars and Python numbers."""

    def binary(self, on_floats: str, on_integers: str, x: Register, y: Register) -> Register:
        """Emit one of two of LLVM's instructions, as the operands' type calls for."""
        x, y = self.alike(x, y)
        return getattr(self, on_integers if is_integer(x) else on_floats)(x, y)

    def plus(self, x: Register, y: Register) -> Register:
        return self.binary("fadd", "add", x, y)

    def minus(self, x: Register, y: Register) -> Register:
        return self.binary("fsub", "sub", x, y)

    def times(self, x: Register, y: Register) -> Register:
        return self.binary("fmul", "mul", x, y)

    def multiply_add(self, x: Register, y: Register, addend: Register) -> Register:
        x, y, addend = self.alike(x, y, addend)
        if is_integer(x):
            return self.add(self.mul(x, y), addend)
        return self.intrinsic("fmuladd", x.type, x, y, addend)

    def negative(self, x: Register) -> Register:
        return self.neg(x) if is_integer(x) else self.fneg(x)

    def magnitude(self, x: Register) -> Register:
        if is_integer(x):
            return self.intrinsic("abs", x.type, x, I1(0))
        return self.intrinsic("fabs", x.type, x)

    def math(self, name: str, *args: Register) -> Register:
        """Emit a function that LLVM has under its C name, such as `sqrt` or `pow`."""
        operands = self.alike(*args)
        return self.intrinsic(name, operands[0].type, *operands)

    def where(self, condition: Register, x: Register, otherwise: Register) -> Register:
        lanes = isinstance(condition.type, ir.VectorType)
        x, otherwise = self.alike(x, otherwise, default=vector(F32) if lanes else None)
        return self.select(self.convert(condition, shaped_like(x.type, I1)), x, otherwise)

    def minimum(self, x: Register, bound: Register) -> Register:
        """A NaN in `x` is kept and one in `bound` is left out, here and in `maximum`."""
        x, bound = self.alike(x, bound)
        return self.select(self.compare("<", bound, x), bound, x)

    def maximum(self, x: Register, bound: Register) -> Register:
        x, bound = self.alike(x, bound)
        return self.select(self.compare(">", bound, x), bound, x)

    def to_bits(self, x: Register) -> Register:
        return self.bitcast(self.convert(x, shaped_like(x.type, F32)), shaped_like(x.type, I32))

    def from_bits(self, bits: Register) -> Register:
        return self.bitcast(bits, shaped_like(bits.type, F32))

    def exp2(self, x: Register) -> Register:
        """A Taylor series on [−½, ½] times a power of two, as the C library's is not vectorised.

        Results that would be subnormal, or nearly so, are 0.
        """
        single = element_of(x.type) == F32
        integer, mantissa, bias, degree = (I32, 23, 127, 6) if single else (I64, 52, 1023, 13)
        x = self.minimum(self.maximum(x, 1 - bias), bias + 1)
        # Adding this leaves a biased exponent in the low bits. It is one short, and the series
        # is doubled, so that the largest finite results do not overflow on the way.
        shifter = 1.5 * 2.0**mantissa + bias - 1
        shifted = self.plus(x, shifter)
        rest = self.fsub(x, self.minus(shifted, shifter))
        terms = [2 * math.log(2) ** power / math.factorial(power) for power in range(degree + 1)]
        series = terms.pop()
        for term in reversed(terms):
            series = self.multiply_add(rest, series, term)
        bits = self.bitcast(shifted, shaped_like(x.type, integer))
        return self.fmul(series, self.bitcast(self.binary("", "shl", bits, mantissa), x.type))

    def log2(self, x: Register) -> Register:
        """The exponent, and the series of atanh for a mantissa between √½ and √2."""
        if element_of(x.type) != F32:
            return self.math("log2", x)
        is_tiny = self.compare("<", x, 2.0**-126)
        bits = self.to_bits(self.where(is_tiny, self.times(x, 2.0**24), x))
        exponent = self.binary("", "ashr", self.minus(bits, 0x3F3504F3), 23)
        mantissa = self.from_bits(self.sub(bits, self.binary("", "shl", exponent, 23)))
        ratio = self.fdiv(self.minus(mantissa, 1), self.plus(mantissa, 1))
        square, series = self.fmul(ratio, ratio), 2 / math.log(2) / 7
        for power in (5, 3, 1):
            series = self.multiply_add(square, series, 2 / math.log(2) / power)
        whole = self.convert(exponent, x.type)
        result = self.multiply_add(ratio, series, self.where(is_tiny, self.minus(whole, 24), whole))
        result = self.where(self.compare("<", x, math.inf), result, x)
        undefined = self.where(self.compare("==", x, 0), -math.inf, math.nan)
        return self.where(self.compare(">", x, 0), result, undefined)

    def cbrt(self, x: Register) -> Register:
        """Refine a guess at |x|^(−⅓) twice, with no division (Moroz et al. 2021)."""
        size = self.magnitude(x)
        if element_of(x.type) != F32:
            return self.math("copysign", self.math("pow", size, 1 / 3), x)
        bits = self.to_bits(size)
        guess = self.multiply_add(self.convert(bits, x.type), -1 / 3, 0x548C2B4B)
        inverse = self.from_bits(self.convert(guess, bits.type))
        cube = self.fmul(self.fmul(size, inverse), self.fmul(inverse, inverse))
        slope = self.multiply_add(cube, 0.5093818292, -1.2509524245)
        inverse = self.fmul(inverse, self.multiply_add(cube, slope, 1.752319676))
        root = self.fmul(self.fmul(x, inverse), inverse)
        cube = self.fmul(self.magnitude(root), inverse)
        root = self.fmul(root, self.multiply_add(cube, -2 / 3, 5 / 3))
        return self.where(self.compare("<", size, math.inf), root, x)

    def to_count(self, x: Register) -> Register:
        """A whole number that is not negative as an int32, modulo 2³¹."""
        wide = self.fptosi(x, shaped_like(x.type, I64))
        return self.binary("", "and_", self.trunc(wide, shaped_like(x.type, I32)), 2**31 - 1)
