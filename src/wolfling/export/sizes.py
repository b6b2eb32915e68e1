"""Sizes that are known now, or only when the model runs: integers, or sympy's formulas."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import sympy

from wolfling.export.errors import Unsupported
from wolfling.jit.values import F64, I64, Operand, Value, maximum, minimum, where

Size: TypeAlias = Any
"""An `int`, or a formula in `Free` sizes."""

Shape: TypeAlias = tuple[Size, ...]


class Free(sympy.Dummy):
    """A number that the caller or a loop decides, such as the size of a batch.

    Attributes:
        hint: A typical value, which guides the choice of layouts and kernels.
    """

    hint: int

    @classmethod
    def named(cls, name: str, hint: int) -> "Free":
        symbol = cls(name, integer=True, nonnegative=True)
        symbol.hint = hint
        return symbol

    def _sympystr(self, printer: Any) -> str:
        return self.name


THREADS = Free.named("threads", 1)


def is_fixed(size: Size) -> bool:
    return not isinstance(size, sympy.Basic)


def simplified(size: Size) -> Size:
    """Return a size in its one usual form, which is an `int` wherever it can be."""
    return size if is_fixed(size) else _expanded(size)


@lru_cache(maxsize=4096)
def _expanded(size: Size) -> Size:
    if not isinstance(size, sympy.Expr):  # It is a condition.
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are sure to be equal."""
    return simplified(first) == simplified(second)


def product(sizes: Iterable[Size]) -> Size:
    return simplified(math.prod(sizes))


def hint(size: Size) -> int:
    return size if is_fixed(size) else _hint(size)


@lru_cache(maxsize=4096)
def _hint(size: Size) -> int:
    return int(size.xreplace({free: sympy.Integer(free.hint) for free in size.free_symbols}))


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Return the strides that leave no gaps, given the dimensions from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, simplified(step * shape[dim])
    return tuple(strides)


def merged(shape: Shape, strides: Shape) -> list[tuple[Size, Size]]:
    """Join neighbouring dimensions that step through memory as one. Return sizes and strides."""
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and same(runs[-1][1], size * stride):
            runs[-1] = simplified(runs[-1][0] * size), stride
        elif size != 1:
            runs.append((size, stride))
    return runs


def evaluate(size: Size, known: Mapping[Free, Operand]) -> Operand:
    """Write the code of a size, or of a condition on sizes."""
    if is_fixed(size):
        return size
    if size.is_Symbol:
        return known[size]
    if size in (sympy.true, sympy.false):
        return bool(size)
    if size.is_number:
        return int(size) if size.is_Integer else float(size)
    form = _FORMS.get(type(size).__name__)
    if form is None:
        raise Unsupported(f"with the size {size}")
    return form(*(evaluate(arg, known) for arg in size.args))


def check_form(size: Size) -> None:
    """Raise `Unsupported` unless `evaluate` can write a size."""
    for part in sympy.preorder_traversal(size):
        if part.is_Symbol and not isinstance(part, Free):
            raise Unsupported("with a size that depends on the data")
        if part.args and type(part).__name__ not in _FORMS:
            raise Unsupported(f"with the size {size}")


def _real(x: Operand) -> Operand:
    return x.to(F64) if isinstance(x, Value) else float(x)


def _floor_divide(x: Operand, divisor: Operand) -> Operand:
    """Floats only estimate a size, so they are not rounded."""
    divisor = where(divisor == 0, 1, divisor)
    if any(isinstance(one, Value) and not one.is_integer for one in (x, divisor)):
        return x / divisor
    quotient = x // divisor
    rest = x - quotient * divisor
    return where((rest != 0) & ((rest ^ divisor) < 0), quotient - 1, quotient)


def _modulo(x: Operand, divisor: Operand) -> Operand:
    return x - _floor_divide(x, divisor) * divisor


def _power(x: Operand, exponent: Operand) -> Operand:
    if isinstance(exponent, int) and exponent > 0:
        return reduce(operator.mul, [x] * exponent)
    base = _real(x) if isinstance(x, Value) else _real(exponent) * 0 + x
    return base.math("pow", exponent)


def _rounded(how: str) -> Callable[[Value], Value]:
    return lambda x: _real(x).math(how).to(I64)


def _over(form: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *args: reduce(form, args)


# By the names of sympy's classes, and of those that torch adds.
_FORMS: dict[str, Callable[..., Any]] = {
    "Add": _over(operator.add),
    "Mul": _over(operator.mul),
    "Max": _over(maximum),
    "Min": _over(minimum),
    "And": _over(operator.and_),
    "Or": _over(operator.or_),
    "Not": operator.invert,
    "Abs": abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "ToFloat": _real,
    "OpaqueUnaryFn_sqrt": lambda x: _real(x).math("sqrt"),
    "OpaqueUnaryFn_log": lambda x: _real(x).math("log"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), _modulo),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda x, y: _real(x) / _real(y)),
    **dict.fromkeys(("TruncToInt", "FloorToInt", "floor"), _rounded("floor")),
    **dict.fromkeys(("CeilToInt", "ceiling"), _rounded("ceil")),
}
