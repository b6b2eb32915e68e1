"""Operations on each entry by itself, beyond Python's operators."""

import math

from torch import Tensor

from wolfling.ops import table
from wolfling.ops.graph import Node
from wolfling.ops.tracing import Traced, Value, apply


def sqrt(x: Value) -> Value:
    return apply(table.SQRT, x)


def cbrt(x: Value) -> Value:
    return apply(table.CBRT, x)


def exp2(x: Value) -> Value:
    return apply(table.EXP2, x)


def log2(x: Value) -> Value:
    return apply(table.LOG2, x)


def minimum(x: Value, bound: Value) -> Value:
    """The smaller of the two. A NaN in `x` is kept and one in `bound` is left out."""
    return apply(table.MINIMUM, x, bound)


def maximum(x: Value, bound: Value) -> Value:
    """The larger of the two. A NaN in `x` is kept and one in `bound` is left out."""
    return apply(table.MAXIMUM, x, bound)


def where(condition: Value, x: Value, otherwise: Value) -> Value:
    if not isinstance(condition, Tensor | Traced):
        return x if condition else otherwise
    return apply(table.WHERE, condition, x, otherwise)


def to_bits(x: Value) -> Value:
    """The int32 bit pattern of `x` as a float32."""
    return apply(table.TO_BITS, x)


def from_bits(bits: Value) -> Value:
    """The float32 with this int32 bit pattern."""
    return apply(table.FROM_BITS, bits)


def to_count(x: Value) -> Value:
    """A whole number that is not negative as an int32, modulo 2³¹."""
    return apply(table.TO_COUNT, x)


def number(value: float, beside: Value) -> Value:
    """Keep `value` out of the compiled code if `beside` is traced, so that it can change freely."""
    return Traced(Node(table.Leaf.NUMBER, data=value)) if isinstance(beside, Traced) else value


def single(x: Value) -> Value:
    """Round to float32."""
    return from_bits(to_bits(x))


def sign(x: Value) -> Value:
    """−1, 0 or 1. Unlike torch's, it keeps a NaN."""
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


def clamp(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


def lerp(x: Value, towards: Value, weight: Value) -> Value:
    return x + weight * (towards - x)


def ratio(numerator: Value, denominator: Value) -> Value:
    """Divide, giving 0 where the denominator is 0."""
    return numerator / where(denominator == 0, math.inf, denominator)
