"""Activations and other functions, in `ops`. Each is good to a few units of float32's rounding."""

import math
from collections.abc import Sequence

from wolfling import ops
from wolfling.ops import Value

# erf(x) = x·P(x²)/Q(x²) on [−4, 4], with the coefficients of the Eigen library, highest first.
_ERF_NUMERATOR = (
    -2.72614225801306e-10,
    2.77068142495902e-08,
    -2.10102402082508e-06,
    -5.69250639462346e-05,
    -7.34990630326855e-04,
    -2.95459980854025e-03,
    -1.60960333262415e-02,
)
_ERF_DENOMINATOR = (
    -1.45660718464996e-05,
    -2.13374055278905e-04,
    -1.68282697438203e-03,
    -7.37332916720468e-03,
    -1.42647390514189e-02,
)


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def exp(x: Value) -> Value:
    return ops.exp2(x * math.log2(math.e))


def log(x: Value) -> Value:
    return ops.log2(x) * math.log(2)


def log1p(x: Value) -> Value:
    """The factor makes up for the rounding of `1 + x`."""
    rounded = 1 + x
    is_plain = (rounded == 1) | (x == math.inf)
    return ops.where(is_plain, x, log(rounded) * (x / (rounded - 1)))


def expm1(x: Value) -> Value:
    series = x * _horner(x, [1 / math.factorial(n) for n in range(7, 0, -1)])
    return ops.where(abs(x) < 0.35, series, exp(x) - 1)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + ops.exp2(x * -math.log2(math.e)))


def tanh(x: Value) -> Value:
    grown = expm1(2 * ops.clamp(x, -10.0, 10.0))
    return grown / (grown + 2)


def erf(x: Value) -> Value:
    inner = ops.clamp(x, -4.0, 4.0)
    square = inner * inner
    return inner * _horner(square, _ERF_NUMERATOR) / _horner(square, _ERF_DENOMINATOR)


def gelu(x: Value) -> Value:
    half = 0.5 * x
    return half * erf(x * math.sqrt(0.5)) + half


def gelu_by_tanh(x: Value) -> Value:
    """`½(1 + tanh y)` is the sigmoid of `2y`."""
    return x * sigmoid(math.sqrt(8 / math.pi) * x * (0.044715 * x * x + 1))


def leaky_relu(x: Value, slope: Value = 0.01) -> Value:
    return ops.where(x > 0, x, x * slope)


def elu(x: Value, alpha: Value = 1, scale: Value = 1, input_scale: Value = 1) -> Value:
    return scale * ops.where(x > 0, x, alpha * expm1(x * input_scale))


def silu(x: Value) -> Value:
    return x * sigmoid(x)


def hardsigmoid(x: Value) -> Value:
    return ops.clamp(x * (1 / 6) + 0.5, 0.0, 1.0)


def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)
