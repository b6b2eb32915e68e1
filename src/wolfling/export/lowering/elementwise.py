"""Operations on each entry by itself. They only extend a formula, and add no step."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from wolfling import ops
from wolfling.export.arrays import Array
from wolfling.export.lowering import formulas
from wolfling.export.lowering.rules import Call, lowers
from wolfling.jit.values import Value, maximum, minimum, where


def _largest(x: Value, y: Value) -> Value:
    """Unlike `maximum`, torch keeps a NaN on either side."""
    return where(y != y, y, maximum(x, y))


def _smallest(x: Value, y: Value) -> Value:
    return where(y != y, y, minimum(x, y))


def _rounding(how: str) -> Callable[[Value], Value]:
    return lambda x: x if x.is_integer else x.math(how)


_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "sqrt": ops.sqrt,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "exp": formulas.exp,
    "exp2": ops.exp2,
    "expm1": formulas.expm1,
    "log": formulas.log,
    "log2": ops.log2,
    "log10": lambda x: ops.log2(x) * math.log10(2),
    "log1p": formulas.log1p,
    "erf": formulas.erf,
    "tanh": formulas.tanh,
    "sigmoid": formulas.sigmoid,
    "silu": formulas.silu,
    "hardsigmoid": formulas.hardsigmoid,
    "hardswish": formulas.hardswish,
    "leaky_relu": formulas.leaky_relu,
    "elu": formulas.elu,
}
"""Formulas in `ops`."""

_ON_ANY: dict[str, Callable[..., Value]] = {
    "mul": lambda x, y: x * y,
    "neg": operator.neg,
    "abs": abs,
    "relu": lambda x: maximum(x, 0),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "maximum": _largest,
    "minimum": _smallest,
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "trunc": _rounding("trunc"),
    "round.default": _rounding("nearbyint"),
    "bitwise_not": operator.invert,
    "logical_not": operator.invert,
    **dict.fromkeys(("bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "logical_or"), operator.or_),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), operator.xor),
}
"""Functions of values that have the type of the result."""

_TESTS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
}

_IN_C = "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erfc hypot"
"""These are rare in a model's hot loops, and come from the C library."""


def _on_floats(formula: Callable[..., Any], call: Call, *operands: Any) -> Array:
    return call.graph.formula(formula, *operands)


def _on_any(function: Callable[..., Value], call: Call, *operands: Any) -> Array:
    return call.graph.compute(function, call.dtype, *operands)


def _test(function: Callable[..., Value], call: Call, *operands: Any) -> Array:
    dtype = torch.float32 if any(map(_is_real, operands)) else torch.int64
    arrays = (call.graph.cast(operand, dtype) for operand in operands)
    return call.graph.apply(lambda site, *values: function(*values), torch.bool, *arrays)


def _in_c(name: str, call: Call, *operands: Any) -> Array:
    arrays = (call.graph.cast(operand, torch.float32) for operand in operands)
    return call.graph.apply(lambda site, *x: site.call_c(name, *x), torch.float32, *arrays)


def _is_real(operand: Any) -> bool:
    if isinstance(operand, Array):
        return operand.dtype.is_floating_point
    return not (isinstance(operand, int) or getattr(operand, "is_integer", None) is True)


for _table, _rule in ((_ON_FLOATS, _on_floats), (_ON_ANY, _on_any), (_TESTS, _test)):
    for _name, _function in _table.items():
        lowers(_name)(partial(_rule, _function))
for _name in _IN_C.split():
    lowers(_name)(partial(_in_c, f"{_name}f"))


@lowers("add")
def add(call: Call, x: Any, y: Any, alpha: Any = 1) -> Array:
    if alpha != 1:
        y = call.graph.compute(operator.mul, call.dtype, y, alpha)
    return call.graph.compute(
        operator.or_ if call.dtype == torch.bool else operator.add, call.dtype, x, y
    )


@lowers("sub")
def subtract(call: Call, x: Any, y: Any, alpha: Any = 1) -> Array:
    return add(call, x, y, -alpha)


@lowers("div")
def divide(call: Call, x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    if call.dtype.is_floating_point and rounding_mode is None:
        return call.graph.compute(operator.truediv, call.dtype, x, y)
    return _divided(call, x, y, rounding_mode == "floor", lambda quotient, rest: quotient)


@lowers("remainder")
def remainder(call: Call, x: Any, y: Any) -> Array:
    return _divided(call, x, y, True, lambda quotient, rest: rest)


@lowers("fmod")
def fmod(call: Call, x: Any, y: Any) -> Array:
    return _divided(call, x, y, False, lambda quotient, rest: rest)


def _divided(call: Call, x: Any, y: Any, floors: bool, choose: Callable[..., Value]) -> Array:
    """Divide to an integer quotient, rounded down or else towards zero, and a remainder."""
    message = f"An integer is divided by zero in {call.graph.origin}."

    def function(site: Any, x: Value, y: Value) -> Value:
        if x.is_integer:
            site.require(y != 0, message)
            size = site.each_lane(operator.floordiv, abs(x), maximum(abs(y), 1))
            quotient = where((x ^ y) < 0, -size, size)
            rest = x - quotient * y
        else:
            rest = site.call_c("fmodf", x, y)
            quotient = ((x - rest) / y).math("nearbyint")
        is_over = (rest != 0) & ((rest < 0) ^ (y < 0)) & floors
        return choose(where(is_over, quotient - 1, quotient), where(is_over, rest + y, rest))

    return call.graph.apply(function, call.dtype, *(call.graph.cast(v, call.dtype) for v in (x, y)))


@lowers("pow")
def power(call: Call, x: Any, exponent: Any) -> Array:
    if isinstance(exponent, int | float):
        if exponent in range(1, 9):
            return call.graph.compute(lambda x: math.prod([x] * int(exponent)), call.dtype, x)
        if exponent in (0.5, -0.5, -1, -2):
            return call.graph.formula(lambda x: x**exponent, x)
    return call.graph.cast(_in_c("powf", call, x, exponent), call.dtype)


@lowers("where.self")
def choose(call: Call, condition: Array, x: Any, otherwise: Any) -> Array:
    options = (call.graph.cast(option, call.dtype) for option in (x, otherwise))
    return call.graph.apply(lambda site, *values: where(*values), call.dtype, condition, *options)


@lowers("clamp")
def clamp(call: Call, x: Array, min: Any = None, max: Any = None) -> Array:
    for bound, on_numbers, on_arrays in ((min, maximum, _largest), (max, minimum, _smallest)):
        if bound is not None:
            function = on_arrays if isinstance(bound, Array) else on_numbers
            x = call.graph.compute(function, call.dtype, x, bound)
    return x


@lowers("hardtanh")
def hardtanh(call: Call, x: Array, low: Any = -1, high: Any = 1) -> Array:
    return clamp(call, x, low, high)


@lowers("gelu")
def gelu(call: Call, x: Array, approximate: str = "none") -> Array:
    return call.graph.formula(formulas.gelu if approximate == "none" else formulas.gelu_by_tanh, x)
