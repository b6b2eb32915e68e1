"""Small number formats and their unbiased rounding, written once for every back end.

`encode` returns values that the format's dtype holds exactly, and `decode` takes them widened to
32 bits. `noise` is a uniform 32-bit integer for each entry.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from wolfling.ops import Value, from_bits, maximum, minimum, to_bits, where

BLOCK = 256
"""How many int8 codes share one scale."""

_ONE = 0x3F800000
_SIGN = -0x80000000
_GOLDEN = -0x61C88647
_QUIET_NAN = 0x7FC00000
_EXPONENT = 0x7F800000
_CODE_SHIFT = 20  # An int8 code keeps 3 of float32's 23 mantissa bits.
_SIGNED_NAN, _SQUARE_INFINITY = -128, 255


@dataclass(frozen=True)
class Format:
    """How values are stored.

    Attributes:
        encode: Maps a value, noise and, for a block format, the scale to what is stored.
        decode: For a block format, maps a code and the scale to a value.
        scale: For a block format, maps the block's largest finite magnitude to its scale.
    """

    dtype: torch.dtype
    resolution: float
    encode: Callable[..., Value]
    decode: Callable[[Value, Value], Value] | None = None
    scale: Callable[[Value], Value] | None = None


def noise(index: Value, step: Value) -> Value:
    """Rounding bits from counters alone, so that replicas and thread counts agree.

    The golden-ratio stride spreads them evenly over a tensor. The offset is a hash (MurmurHash3's
    finaliser), which makes each entry's noise uniform and independent from step to step.
    """
    key = step * _GOLDEN
    for shift, multiplier in ((16, -0x7A143595), (13, -0x3D4D51CB)):
        key = (key ^ _top(key, 32 - shift)) * multiplier
    return index * _GOLDEN + (key ^ _top(key, 16))


def finite_magnitude(value: Value) -> Value:
    """What an entry contributes to its block's scale: nothing, if it is NaN or infinite."""
    return where(abs(value) < math.inf, abs(value), 0.0)


def _top(bits: Value, count: int) -> Value:
    return (bits >> (32 - count)) & ((1 << count) - 1)


def _shorten(value: Value, noise: Value, dropped: int) -> Value:
    """Drop mantissa bits, rounding away from zero with the probability that they make up."""
    bits = minimum(to_bits(value), _QUIET_NAN)  # The largest NaNs would carry into the sign.
    return from_bits((bits + _top(noise, dropped)) & -(1 << dropped))


def _to_bfloat16(value: Value, noise: Value) -> Value:
    return _shorten(value, noise, 16)


def _to_float16(value: Value, noise: Value) -> Value:
    # Lifting the subnormal values into the lowest binade gives them the same even spacing.
    magnitude = abs(value)
    lift = where(magnitude < 2.0**-14, 2.0**-14, 0.0)
    rounded = _shorten(magnitude + lift, noise, 13) - lift
    return from_bits(to_bits(rounded) | (to_bits(value) & _SIGN))


def _compand(magnitude: Value, noise: Value, scale: Value) -> Value:
    """The leading bits of `1 + magnitude/scale`: even steps near 0, then 8 to each doubling."""
    return (to_bits(magnitude * (1 / scale) + 1) + (_top(noise, _CODE_SHIFT) - _ONE)) >> _CODE_SHIFT


def _expand(code: Value, scale: Value) -> Value:
    return (from_bits((code << _CODE_SHIFT) + _ONE) - 1) * scale


def _scale_below(doublings: int) -> Callable[[Value], Value]:
    # A power of two keeps the grid still from step to step, so a slow average gathers little noise.
    return lambda peak: maximum(from_bits(to_bits(peak) & _EXPONENT) * 2.0**-doublings, 2.0**-126)


def _encode_signed(value: Value, noise: Value, scale: Value) -> Value:
    code = _compand(abs(value), noise, scale)
    return where(abs(value) < math.inf, where(value < 0, -code, code), _SIGNED_NAN)


def _decode_signed(code: Value, scale: Value) -> Value:
    value = from_bits(to_bits(_expand(abs(code), scale)) | (code & _SIGN))
    return where(code == _SIGNED_NAN, math.nan, value)


def _encode_square(value: Value, noise: Value, scale: Value) -> Value:
    # Steps are divided by these, so none is rounded down to zero.
    code = where(value > 0, maximum(_compand(value, noise, scale), 1), 0)
    return where(abs(value) < math.inf, code, _SQUARE_INFINITY)


def _decode_square(code: Value, scale: Value) -> Value:
    return where((code & 255) == _SQUARE_INFINITY, math.inf, _expand(code & 255, scale))


_HALVES = {
    torch.bfloat16: Format(torch.bfloat16, 2.0**-7, _to_bfloat16),
    torch.float16: Format(torch.float16, 2.0**-10, _to_float16),
}
_BLOCKS = {
    "signed": Format(torch.int8, 2.0**-3, _encode_signed, _decode_signed, _scale_below(14)),
    "square": Format(torch.int8, 2.0**-3, _encode_square, _decode_square, _scale_below(30)),
}


def format_of(dtype: torch.dtype | None, kind: str = "signed") -> Format | None:
    """The format of values stored as `dtype`, or None if they are stored as they are computed."""
    return _BLOCKS[kind] if dtype == torch.int8 else _HALVES.get(dtype) if dtype else None


def working_dtype(weight: torch.dtype) -> torch.dtype:
    """The type of the arithmetic, and of full-precision state."""
    return torch.promote_types(weight, torch.float32)
