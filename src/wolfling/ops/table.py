"""The closed table of primitives: all that a traced step can hold, with each back end's form.

An operation that is not here is either written in these, once, or refused when it is traced. The
LLVM forms are in `rendering`, so that this module imports without llvmlite.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Kind(Enum):
    """What a value holds. Reals have the working dtype, and integers 32 bits that wrap around."""

    REAL = "real"
    INT = "integer"
    BOOL = "boolean"


REAL, INT, BOOL = Kind


@dataclass(frozen=True, eq=False)
class Primitive:
    """An elementwise operation.

    Attributes:
        takes: The kinds that its operands may have. They all have the same one.
        torch: Its form where an operand is a tensor. The others may be numbers.
        number: Its form on NumPy's numbers and arrays.
        triton: A template of its source.
        gives: The kind of its result, if that is not the operands'.
    """

    name: str
    takes: tuple[Kind, ...]
    torch: Callable[..., Any]
    number: Callable[..., Any]
    triton: str
    gives: Kind | None = None


PRIMITIVES: dict[str, Primitive] = {}
_REALS, _NUMBERS, _BITS = (REAL,), (REAL, INT), (INT, BOOL)


def _define(*fields: Any, gives: Kind | None = None) -> Primitive:
    primitive = Primitive(*fields, gives=gives)  # type: ignore[misc]
    PRIMITIVES[primitive.name] = primitive
    return primitive


def _infix(symbol: str, form: Any, takes: tuple[Kind, ...], gives: Kind | None = None) -> Primitive:
    return _define(symbol, takes, form, form, f"{{0}} {symbol} {{1}}", gives=gives)


def _bounded(name: str, symbol: str, beats: Any, side: str) -> Primitive:
    """`minimum` or `maximum`. A NaN in `x` is kept and one in `bound` is left out."""

    def in_torch(x: Any, bound: Any) -> Tensor:
        if isinstance(bound, Tensor):
            return torch.where(beats(bound, x), bound, x)
        return x if math.isnan(bound) else x.clamp(**{side: bound})

    def on_numbers(x: Any, bound: Any) -> Any:
        return _where_on_numbers(beats(bound, x), bound, x)

    triton = f"tl.where({{1}} {symbol} {{0}}, {{1}}, {{0}})"
    return _define(name, _NUMBERS, in_torch, on_numbers, triton)


def _where_on_numbers(condition: Any, x: Any, otherwise: Any) -> Any:
    return np.where(condition, x, otherwise)[()]


def _where(condition: Any, x: Any, otherwise: Any) -> Any:
    if isinstance(condition, Tensor):
        return torch.where(condition, x, otherwise)
    chosen, other = (x, otherwise) if condition else (otherwise, x)
    return chosen if isinstance(chosen, Tensor) else torch.full_like(other, chosen)


ADD = _infix("+", operator.add, _NUMBERS)
SUB = _infix("-", operator.sub, _NUMBERS)
MUL = _infix("*", operator.mul, _NUMBERS)
AND = _infix("&", operator.and_, _BITS)
OR = _infix("|", operator.or_, _BITS)
XOR = _infix("^", operator.xor, _BITS)
SHIFT_LEFT = _infix("<<", operator.lshift, (INT,))
SHIFT_RIGHT = _infix(">>", operator.rshift, (INT,))
LESS = _infix("<", operator.lt, _NUMBERS, gives=BOOL)
AT_MOST = _infix("<=", operator.le, _NUMBERS, gives=BOOL)
EQUAL = _infix("==", operator.eq, _NUMBERS, gives=BOOL)
MINIMUM = _bounded("minimum", "<", operator.lt, "max")
MAXIMUM = _bounded("maximum", ">", operator.gt, "min")

# Each row: the name, the kinds that it takes, and its torch, NumPy and Triton forms.
# fmt: off
DIV = _define("/", _REALS, operator.truediv, np.divide, "tl.div_rn({0}, {1})")
POW = _define("**", _REALS, operator.pow, np.power, "power({0}, {1})")
NEG = _define("unary -", _NUMBERS, operator.neg, operator.neg, "{0} * -1")
NOT = _define("~", _BITS, operator.invert, np.invert, "~{0}")
ABS = _define("abs", _NUMBERS, abs, abs, "tl.abs({0})")
SQRT = _define("sqrt", _REALS, torch.sqrt, np.sqrt, "tl.sqrt_rn({0})")
CBRT = _define("cbrt", _REALS, lambda x: (x.abs() ** (1 / 3)).copysign(x), np.cbrt,
               "tl.exp2(tl.log2(tl.abs({0})) / 3) * tl.where({0} < 0, -1, 1)")
EXP2 = _define("exp2", _REALS, torch.exp2, np.exp2, "tl.exp2({0})")
LOG2 = _define("log2", _REALS, torch.log2, np.log2, "tl.log2({0})")
WHERE = _define("where", tuple(Kind), _where, _where_on_numbers, "tl.where({0}, {1}, {2})")
TO_BITS = _define("to_bits", _REALS, lambda x: x.float().view(torch.int32),
                  lambda x: np.float32(x).view(np.int32),
                  "{0}.to(tl.int32, bitcast=True)", gives=INT)
FROM_BITS = _define("from_bits", (INT,), lambda bits: bits.view(torch.float32),
                    lambda bits: np.float64(np.int32(bits).view(np.float32)),
                    "{0}.to(tl.float32, bitcast=True)", gives=REAL)
TO_COUNT = _define("to_count", _REALS, lambda x: (x.long() % 2**31).int(),
                   lambda x: np.int32(np.int64(x) % 2**31),
                   "({0}.to(tl.int64) & 0x7FFFFFFF).to(tl.int32)", gives=INT)
# fmt: on


class Leaf(Enum):
    """Where a value comes from, if it is not computed."""

    CONSTANT = "a number that is compiled in"
    NUMBER = "a number of the step's own, such as a set's, that is not compiled in"
    OPTION = "an option that is read on every step"
    ARGUMENT = "a number for each tensor that an earlier phase has worked out"
    STORED = "the weights, the gradient or an entry of the state"
    COUNT = "the number of weights"
    INDEX = "each weight's place in memory"
    LOAD = "what a buffer holds, before it is decoded"


class Barrier(Enum):
    """An operation that must wait for every entry of its operands."""

    DOT = "dot"
    PEAK = "peak"
    TOPK_STATS = "topk_stats"
    CALL_TORCH = "call_torch"
    COLLECT = "collect"


class Part(Enum):
    """An operation that only the tracer writes."""

    ITEM = "one of the numbers that a barrier gives"
    BLOCK_PEAK = "the largest finite number in each block"
