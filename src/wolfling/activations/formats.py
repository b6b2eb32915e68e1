"""The codes of activations, written once in `ops` for the fused kernels and for torch.

A format sees a tensor as blocks of neighbours in memory. It may keep some statistics of each block,
and be given some constants for all of them. `noise` is a uniform 32-bit integer for each number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from wolfling.ops import Value, clamp, from_bits, maximum, minimum, ratio, to_bits, where

BLOCK = 64
"""How many numbers share their statistics."""

_ONE = 0x3F800000
_INTEGERS, _INTEGERS_BITS = 2.0**23, 0x4B000000  # From here on, a float32's last bit counts ones.


@dataclass(frozen=True, eq=False)
class Format:
    """How numbers are stored.

    Attributes:
        bits: The size of a code: 1, 4, 8 or 16.
        encode: Maps a number, noise, its block's statistics and the constants to a code.
        decode: Maps a code, its block's statistics and the constants to a number.
        statistics: Each maps the least and the greatest gauge in a block to something to keep.
            Both are NaN if any gauge is.
        gauge: Maps a number and the constants to what the statistics are of.
    """

    bits: int
    encode: Callable[..., Value]
    decode: Callable[..., Value]
    statistics: tuple[Callable[[Value, Value], Value], ...] = ()
    gauge: Callable[..., Value] = lambda x, *constants: x


def noise_for(counter: Value) -> Value:
    """Hash a number's index plus a seed. No generator is involved, so threads do not matter."""
    mixed = counter * -0x61C88647
    return (mixed ^ (mixed >> 15)) * -0x7A143595


def _top(noise: Value, count: int) -> Value:
    return (noise >> (32 - count)) & ((1 << count) - 1)


def _round(x: Value, noise: Value, largest: int) -> Value:
    """Round to an integer from 0 to `largest`, up or down at random so that the mean is `x`."""
    jitter = from_bits(_top(noise, 23) | _ONE) - 1.5
    return clamp(to_bits(x + jitter + _INTEGERS) - _INTEGERS_BITS, 0, largest)


def _as_real(code: Value) -> Value:
    return from_bits(code | _INTEGERS_BITS) - _INTEGERS


@cache
def linear(bits: int) -> Format:
    """Even steps from a block's least number to its greatest."""
    largest = 2**bits - 1

    def encode(x: Value, noise: Value, least: Value, step: Value) -> Value:
        return _round((x - least) * ratio(1.0, step), noise, largest)

    def decode(code: Value, least: Value, step: Value) -> Value:
        return _as_real(code) * step + least

    def step(least: Value, greatest: Value) -> Value:
        return (greatest - least) * (1 / largest)

    return Format(bits, encode, decode, (lambda least, greatest: least, step))


@cache
def rectified(bits: int) -> Format:
    """For a ReLU's output. Code 0 is zero, and the others are even steps from just above it.

    So zero stays zero and a positive number stays positive, with no bias to speak of.
    """
    steps = 2**bits - 2

    def encode(x: Value, noise: Value, step: Value) -> Value:
        return where(x <= 0, 0, _round(x * ratio(1.0, step), noise, steps) + 1)

    def decode(code: Value, step: Value) -> Value:
        least_positive = maximum(step * 2.0**-12, 2.0**-126)
        return where(code == 0, 0.0, maximum(_as_real(code - 1) * step, least_positive))

    return Format(bits, encode, decode, (lambda least, greatest: greatest * (1 / steps),))


@cache
def probability(bits: int) -> Format:
    """For numbers from 0 to 1, whose distance from the nearer end may be divided by.

    One bit tells the end. The rest are the leading bits of `1 + distance·2³¹` as a float32, so the
    error is in proportion to the distance.
    """
    dropped = 23 - (bits - 6)
    near_one, not_a_number = 1 << (bits - 1), 31 << (bits - 6)

    def encode(p: Value, noise: Value) -> Value:
        lifted = to_bits(abs(minimum(p, 1 - p) * 2.0**31 + 1))
        code = minimum((lifted - _ONE + _top(noise, dropped)) >> dropped, not_a_number)
        return where(p > 0.5, code | near_one, code)

    def decode(code: Value) -> Value:
        size = code & (near_one - 1)
        distance = (from_bits((size << dropped) + _ONE) - 1) * 2.0**-31
        return where(size == not_a_number, math.nan, where(code < near_one, distance, 1 - distance))

    return Format(bits, encode, decode)


def _is_between(x: Value, noise: Value, low: Value, high: Value, *values: Value) -> Value:
    return to_bits(where((x <= low) | (x >= high), _INTEGERS, _INTEGERS + 1)) & 1


def _choose(code: Value, low: Value, high: Value, inside: Value, outside: Value) -> Value:
    return where(code == 0, outside, inside)


MASK = Format(1, _is_between, _choose)
"""Whether a number lies between two constants. The other two constants stand for yes and no."""

CHECKED_MASK = Format(
    1,
    lambda x, noise, error, *constants: _is_between(x, noise, *constants),
    lambda code, error, *constants: _choose(code, *constants),
    statistics=(lambda least, greatest: greatest,),
    gauge=lambda x, low, high, inside, outside: abs(x - where(x <= low, outside, inside)),
)
"""`MASK` with no upper bound, which also keeps each block's largest error."""
