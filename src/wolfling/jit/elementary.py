"""Elementary functions on vectors, written out because the C library's are not vectorised."""

import math
from collections.abc import Sequence

from wolfling.jit.values import F32, I32, I64, Value, fma, maximum, minimum, shaped_like, where


def to_bits(x: Value) -> Value:
    """The int32 bit pattern of `x` as a float32."""
    return x.to(F32).view(shaped_like(x.type, I32))


def from_bits(bits: Value) -> Value:
    return bits.view(shaped_like(bits.type, F32))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The coefficients start with the constant one."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(x, total, coefficient)
    return total


def exp2(x: Value) -> Value:
    """A Taylor series on [−½, ½] times a power of two. Subnormal results, or nearly so, are 0."""
    integer, mantissa, bias, degree = (I32, 23, 127, 6) if x.element == F32 else (I64, 52, 1023, 13)
    x = minimum(maximum(x, 1 - bias), bias + 1)
    # Adding this leaves a biased exponent in the low bits. It is one short, and the series
    # is doubled, so that the largest finite results do not overflow on the way.
    shifter = 1.5 * 2.0**mantissa + bias - 1
    shifted = x + shifter
    terms = [2 * math.log(2) ** power / math.factorial(power) for power in range(degree + 1)]
    series = polynomial(x - (shifted - shifter), terms)
    return series * (shifted.view(shaped_like(x.type, integer)) << mantissa).view(x.type)


def log2(x: Value) -> Value:
    """The exponent, and the series of atanh for a mantissa between √½ and √2."""
    if x.element != F32:
        return x.math("log2")
    is_tiny = x < 2.0**-126
    bits = to_bits(where(is_tiny, x * 2.0**24, x))
    exponent = (bits - 0x3F3504F3) >> 23
    mantissa = from_bits(bits - (exponent << 23))
    ratio = (mantissa - 1) / (mantissa + 1)
    series = polynomial(ratio * ratio, [2 / math.log(2) / power for power in (1, 3, 5, 7)])
    integer_part = exponent.to(F32)
    result = fma(ratio, series, where(is_tiny, integer_part - 24, integer_part))
    undefined = where(x == 0, -math.inf, math.nan)
    return where(x > 0, where(x < math.inf, result, x), undefined)


def cbrt(x: Value) -> Value:
    """Refine a guess at |x|^(−⅓) twice, with no division (Moroz et al. 2021)."""
    size = abs(x)
    if x.element != F32:
        return size.math("pow", 1 / 3).math("copysign", x)
    inverse = from_bits(fma(to_bits(size).to(F32), -1 / 3, 0x548C2B4B).to(I32))
    cube = (size * inverse) * (inverse * inverse)
    inverse *= polynomial(cube, [1.752319676, -1.2509524245, 0.5093818292])
    root = x * inverse * inverse
    root *= fma(abs(root) * inverse, -2 / 3, 5 / 3)
    return where(size < math.inf, root, x)
