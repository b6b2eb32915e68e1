"""Stand-ins for tensors, which record the primitives applied to them and refuse the rest."""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np
from torch import Tensor

from wolfling.ops import table
from wolfling.ops.graph import Node
from wolfling.ops.table import BOOL, INT, REAL, Kind, Leaf, Primitive

Value: TypeAlias = Any
"""One number for the tensor or one for each weight: a float, a tensor, or a `Traced` for either."""


class TraceError(ValueError):
    """A step uses an operation that not every back end has."""

    def __init__(self, operation: str, remedy: str = "") -> None:
        remedy = remedy or "write it in wolfling.ops, or give whole tensors to ops.call_torch"
        super().__init__(f"{operation} cannot be traced: {remedy}")


def apply(primitive: Primitive, *args: Value) -> Value:
    """Record a primitive if an operand is traced, and otherwise work it out."""
    if any(isinstance(arg, Traced) for arg in args):
        return Traced(_record(primitive, args))
    if any(isinstance(arg, Tensor) for arg in args):
        return primitive.torch(*args)
    with np.errstate(all="ignore"):
        return np.asarray(primitive.number(*args)).item()


def node_of(value: Value, kind: Kind, operation: str) -> Node:
    """Return the node of an operand, as a value of the given kind."""
    if isinstance(value, Traced):
        if value.node.kind is kind:
            return value.node
        if (value.node.kind, kind) == (BOOL, REAL):
            return apply(table.WHERE, value, 1.0, 0.0).node
        if kind is BOOL:
            return (value != 0).node
        raise TraceError(
            f"{operation} on {value.node.kind.value} values", f"it needs {kind.value}s"
        )
    if not isinstance(value, numbers.Real | np.bool_):
        remedy = "keep a tensor in the state, and give a number as a float"
        raise TraceError(f"{operation} on a {type(value).__name__}", remedy)
    if kind is INT and not (isinstance(value, numbers.Integral) and -(2**31) <= int(value) < 2**31):
        raise TraceError(f"{operation} of an integer value and {value!r}", "it needs an int32")
    return Node(Leaf.CONSTANT, data={REAL: float, INT: int, BOOL: bool}[kind](value), kind=kind)


def _record(primitive: Primitive, args: tuple[Value, ...]) -> Node:
    name = f"'{primitive.name}'"
    conditions = [node_of(args[0], BOOL, name)] if primitive is table.WHERE else []
    kind = _common_kind(args[len(conditions) :])
    if kind not in primitive.takes:
        allowed = " or ".join(f"{one.value}s" for one in primitive.takes)
        raise TraceError(f"{name} on {kind.value} values", f"it takes {allowed}")
    nodes = (*conditions, *(node_of(arg, kind, name) for arg in args[len(conditions) :]))
    shifts = primitive in (table.SHIFT_LEFT, table.SHIFT_RIGHT)
    if shifts and not (nodes[1].op is Leaf.CONSTANT and 0 <= nodes[1].data < 32):
        raise TraceError(f"this {name}", "shift by a constant from 0 to 31")
    extent = max(node.extent for node in nodes)
    return Node(primitive, nodes, kind=primitive.gives or kind, extent=extent)


def _common_kind(operands: tuple[Value, ...]) -> Kind:
    """A plain number takes the kind of what it meets, and a boolean that meets one is 0 or 1."""
    kinds = {operand.node.kind for operand in operands if isinstance(operand, Traced)}
    if REAL in kinds or INT in kinds:
        return REAL if REAL in kinds else INT
    return BOOL if all(isinstance(operand, Traced | bool) for operand in operands) else REAL


def _both_ways(primitive: Primitive) -> tuple[Callable[..., Value], Callable[..., Value]]:
    return lambda x, y: apply(primitive, x, y), lambda x, y: apply(primitive, y, x)


def _refusal(operation: str, remedy: str = "") -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(operation, remedy)

    return refuse


class Traced:
    """A value in a step that is being traced.

    Attributes:
        truth: What `if` finds, where that is known: an option is traced only if it is not zero.
    """

    __slots__ = ("node", "truth")

    def __init__(self, node: Node, truth: bool | None = None) -> None:
        self.node, self.truth = node, truth

    __add__, __radd__ = _both_ways(table.ADD)
    __sub__, __rsub__ = _both_ways(table.SUB)
    __mul__, __rmul__ = _both_ways(table.MUL)
    __truediv__, __rtruediv__ = _both_ways(table.DIV)
    __and__, __rand__ = _both_ways(table.AND)
    __or__, __ror__ = _both_ways(table.OR)
    __xor__, __rxor__ = _both_ways(table.XOR)
    __lshift__, __rlshift__ = _both_ways(table.SHIFT_LEFT)
    __rshift__, __rrshift__ = _both_ways(table.SHIFT_RIGHT)
    __lt__, __gt__ = _both_ways(table.LESS)
    __le__, __ge__ = _both_ways(table.AT_MOST)
    __rpow__ = _both_ways(table.POW)[1]

    def __eq__(self, other: Value) -> Value:
        return apply(table.EQUAL, self, other)

    def __ne__(self, other: Value) -> Value:
        return ~(self == other)

    def __neg__(self) -> Value:
        return Traced(self.node.args[0]) if self.node.op is table.NEG else apply(table.NEG, self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply(table.ABS, self)

    def __invert__(self) -> Value:
        return apply(table.NOT, self)

    def __pow__(self, exponent: Value) -> Value:
        """The usual exponents become products and roots, which vectorise where `pow` does not."""
        if self.node.is_field and isinstance(exponent, int | float):
            if exponent in (-2, -1, -0.5, -0.25):
                return 1 / self**-exponent
            if exponent in (1, 2, 3, 4):
                return self if exponent == 1 else self ** (exponent - 1) * self
            if exponent in (0.5, 0.25, 0.125):
                return apply(table.SQRT, self ** (2 * exponent))
        return apply(table.POW, self, exponent)

    def __bool__(self) -> bool:
        if self.truth is None:
            remedy = "its value is not known yet, so use ops.where, ops.minimum or ops.maximum"
            raise TraceError("bool (as in if, and, or, not, min and max)", remedy)
        return self.truth

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise TraceError(f"'.{name}'")

    @classmethod
    def __torch_function__(cls, function: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(f"torch's '{function.__name__}'")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Value, **kwargs: Any) -> Value:
        """Serve `np.float64(2) * x`, which reaches this and not `__rmul__`."""
        forms = {"add": table.ADD, "subtract": table.SUB, "multiply": table.MUL}
        forms |= {"divide": table.DIV, "power": table.POW}
        if ufunc.__name__ not in forms or method != "__call__" or kwargs:
            raise TraceError(f"NumPy's '{ufunc.__name__}'")
        return apply(forms[ufunc.__name__], *args)

    __array__ = __array_function__ = _refusal("a function of NumPy's")
    __float__ = _refusal("float (as in the functions of math)")
    __int__ = __index__ = _refusal("int")
    __round__ = _refusal("round")
    __len__ = _refusal("len", "the number of weights is s.count")
    __iter__ = _refusal("iteration")
    __getitem__ = __setitem__ = _refusal("indexing with '[]'")
    __matmul__ = __rmatmul__ = _refusal("'@'")
    __mod__ = __rmod__ = _refusal("'%'")
    __floordiv__ = __rfloordiv__ = _refusal("'//'")
