"""Operations on all of a tensor's entries. Each that waits on another costs one more pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from wolfling.ops.elementwise import sqrt, to_count
from wolfling.ops.graph import Extent, Node
from wolfling.ops.table import BOOL, INT, REAL, Barrier, Leaf, Part
from wolfling.ops.tracing import Traced, TraceError, Value, node_of

SAMPLE_PERIOD = 4096


def dot(x: Value, y: Value) -> Value:
    """The sum of `x·y`. One of them may be a single number."""
    if _any_traced(x, y):
        return Traced(_barrier(Barrier.DOT, [x, y]))
    return (x * y).sum()


def norm(x: Value) -> Value:
    return sqrt(dot(x, x))


def peak(x: Value) -> tuple[Value, ...]:
    """Return the largest entry, leaving out NaN, and how many entries equal it."""
    if _any_traced(x):
        return _items(_barrier(Barrier.PEAK, [x]), 2)
    entries = (
        x.nan_to_num(-math.inf, math.inf, -math.inf) if x.numel() else x.new_full((), -math.inf)
    )
    largest = entries.max()
    return largest, (x == largest).sum().to(x.dtype)


def topk_stats(x: Value, fraction: float) -> tuple[Value, ...]:
    """Find the k largest magnitudes, as `(threshold, share, k, their sum of squares)`.

    They are those above the threshold and a `share` of each that equals it. Sharing among ties
    keeps the choice independent of the order of the entries.
    """
    if _any_traced(fraction):
        raise TraceError("topk_stats with a traced fraction", "give it a float")
    if _any_traced(x):
        return _items(_barrier(Barrier.TOPK_STATS, [x], fraction), 4)
    if not x.numel():
        return 0.0, 0.0, 0, 0.0
    magnitudes = x.abs().flatten()
    k = count_of(fraction, len(magnitudes))
    largest = magnitudes.topk(k, sorted=False).values
    threshold = largest.min()
    share = (largest == threshold).sum().to(x.dtype) / (magnitudes == threshold).sum()
    return threshold, share, k, dot(largest, largest)


def count_of(fraction: float, total: int) -> int:
    """`ceil(fraction·total)`, where 7% of 100 is 7 although `0.07 * 100` exceeds it."""
    return max(1, math.ceil(round(fraction * total, 6)))


def collect(condition: Traced, x: Traced) -> Value:
    """List the entries of `x` where the condition holds. It serves only as a phase's output."""
    nodes = node_of(condition, BOOL, "collect"), node_of(x, REAL, "collect")
    return Traced(Node(Barrier.COLLECT, nodes))


def count_and_list(scores: Traced, low: Traced, high: Traced) -> dict[str, Value]:
    """One pass of the search in `engine/topk.py`: what lies above a range, and what inside it."""
    above = scores > high
    inside = (scores >= low) & ~above
    return {"above": dot(above, 1), "inside": dot(inside, 1), "found": collect(inside, scores)}


def sample(x: Traced, span: Traced) -> Value:
    """`collect` the first `span` entries of each `SAMPLE_PERIOD`. Kernels read no others."""
    index, count = Traced(Node(Leaf.INDEX, kind=INT, extent=Extent.FIELD)), to_count(span)
    listed = collect((index & (SAMPLE_PERIOD - 1)) < count, x)
    listed.node.args += (count.node,)
    return listed


@dataclass(frozen=True, eq=False)
class TorchCall:
    """Torch code in a step.

    Attributes:
        args: Its arguments, with `...` in place of each that is traced.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    batched: bool

    def on(self, tensors: list[list[Any]]) -> list[Tensor]:
        """Call it for some tensors, given each one's values of the traced arguments."""
        if not self.batched:
            return [self._call(values) for values in tensors]
        return list(self._call([list(values) for values in zip(*tensors, strict=True)]))

    def _call(self, values: list[Any]) -> Any:
        traced = iter(values)
        return self.function(*(next(traced) if arg is ... else arg for arg in self.args))


def call_torch(function: Callable[..., Any], *args: Value, batched: bool = False) -> Value:
    """Call torch code that maps unsharded tensors to one tensor of the weights' shape.

    Args:
        function: It must leave its per-weight arguments as they are.
        args: Values of the step, which it gets as tensors and floats, and any others.
        batched: Call it once for several tensors. Each value of the step then arrives as a list,
            and it returns a list.
    """
    is_value = [isinstance(arg, Traced | Tensor) for arg in args]
    fixed = tuple(... if traced else arg for arg, traced in zip(args, is_value, strict=True))
    values = [arg for arg, traced in zip(args, is_value, strict=True) if traced]
    call = TorchCall(function, fixed, batched)
    if not _any_traced(*args):
        return call.on([values])[0]
    node = _barrier(Barrier.CALL_TORCH, values, call)
    node.extent = Extent.FIELD
    return Traced(node)


def _any_traced(*values: Value) -> bool:
    return any(isinstance(value, Traced) for value in values)


def _barrier(op: Barrier, args: list[Value], data: Any = None) -> Node:
    node = Node(op, tuple(node_of(arg, REAL, op.value) for arg in args), data)
    if not node.fields:
        raise TraceError(f"{op.value} of single numbers", "give it a number for each weight")
    return node


def _items(node: Node, count: int) -> tuple[Value, ...]:
    return tuple(Traced(Node(Part.ITEM, (node,), index)) for index in range(count))
