"""The operations that rules and sets are written in.

Code built from Python's arithmetic and these functions runs as it stands on floats and torch
tensors. Given `torch.fx` proxies it records itself instead, and the record is compiled.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Proxy

Value: TypeAlias = Any
"""One number per tensor or one per weight: a float, a tensor, or a proxy for either."""


def primitive(function: Callable[..., Value]) -> Callable[..., Value]:
    """Make `function` one step of a trace. Every compiling back end must know it by name."""

    @functools.wraps(function)
    def operation(*args: Value) -> Value:
        for arg in args:
            if isinstance(arg, Proxy):
                return arg.tracer.create_proxy("call_function", operation, args, {})
        return function(*args)

    return operation


def wide(x: Tensor) -> Tensor:
    """Convert to the most precise type that the tensor's device has."""
    return x.float() if x.is_mps else x.double()


# Elementwise


@primitive
def sqrt(x: Value) -> Value:
    return x.sqrt() if isinstance(x, Tensor) else math.sqrt(x)


@primitive
def exp2(x: Value) -> Value:
    return x.exp2()


@primitive
def sign(x: Value) -> Value:
    return x.sign()


@primitive
def minimum(x: Value, bound: Value) -> Value:
    """The smaller of the two. A NaN in `x` is kept; one in `bound` may not be."""
    if isinstance(x, Tensor):
        return x.clamp(max=bound)
    return bound.clamp(max=x) if isinstance(bound, Tensor) else min(x, bound)


@primitive
def maximum(x: Value, bound: Value) -> Value:
    """The larger of the two. A NaN in `x` is kept; one in `bound` may not be."""
    if isinstance(x, Tensor):
        return x.clamp(min=bound)
    return bound.clamp(min=x) if isinstance(bound, Tensor) else max(x, bound)


@primitive
def where(condition: Value, x: Value, otherwise: Value) -> Value:
    if not isinstance(condition, Tensor):
        return x if condition else otherwise
    if not (condition.ndim or isinstance(x, Tensor)):
        x = wide(condition).fill_(x)  # Between two floats, torch would answer in float32.
    return torch.where(condition, x, otherwise)


def clamp(x: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(x, low), high)


def lerp(x: Value, towards: Value, weight: Value) -> Value:
    return x + weight * (towards - x)


def ratio(numerator: Value, denominator: Value) -> Value:
    """Divide, giving 0 where the denominator is 0."""
    return numerator / where(denominator == 0, math.inf, denominator)


# Bit patterns, for the storage formats


@primitive
def to_bits(x: Value) -> Value:
    """The int32 bit pattern of `x` as a float32."""
    return x.float().view(torch.int32)


@primitive
def from_bits(bits: Value) -> Value:
    """The float32 with this int32 bit pattern."""
    return bits.view(torch.float32)


# Over a whole tensor. A fused step needs one more pass for each of these that waits on another.


@primitive
def dot(x: Value, y: Value) -> Value:
    return (x * y).sum()


@primitive
def peak(x: Value) -> Value:
    """Return the largest entry, and how many entries equal it."""
    largest = x.max()
    return largest, (x == largest).sum().to(x.dtype)


@primitive
def cut(x: Value, fraction: float) -> Value:
    """Find the k largest magnitudes, as `(threshold, share, k, their sum of squares)`.

    They are those above the threshold and a `share` of each that equals it. Sharing among ties
    keeps the choice independent of the order of the entries.
    """
    magnitudes = x.abs().flatten()
    k = count_of(fraction, len(magnitudes))
    largest = magnitudes.topk(k, sorted=False).values
    threshold = largest.min()
    share = (largest == threshold).sum().to(x.dtype) / (magnitudes == threshold).sum()
    return threshold, share, k, dot(largest, largest)


def whole(function: Callable[..., Tensor], *args: Value) -> Value:
    """Call ordinary torch code that maps whole tensors to one tensor of the weights' shape."""

    def opaque(*values: Value) -> Tensor:
        return function(*values)

    return primitive(opaque)(*args)


def norm(x: Value) -> Value:
    return sqrt(dot(x, x))


def count_of(fraction: float, total: int) -> int:
    """`ceil(fraction·total)`, where 7% of 100 is 7 although `0.07 * 100` exceeds it."""
    return max(1, math.ceil(round(fraction * total, 6)))
