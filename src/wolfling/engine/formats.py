"""The low-precision formats and their unbiased rounding, written once for every back end.

`encode` returns codes that the format's `code_dtype` holds exactly, and `decode` takes them widened
to 32 bits. `noise` is a uniform 32-bit integer for each entry.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from wolfling.ops import Value, clamp, from_bits, maximum, minimum, single, to_bits, to_count, where

BLOCK = 256
"""How many int8 codes share one scale."""

_ONE = 0x3F800000
_SIGN = -0x80000000
_GOLDEN = -0x61C88647
_QUIET_NAN = 0x7FC00000
_EXPONENT = 0x7F800000
_CODE_SHIFT = 20  # An int8 code keeps 3 of float32's 23 mantissa bits.
_SIGNED_DOUBLINGS, _SIGNED_NAN = 15, 127
_SQUARE_DOUBLINGS, _SQUARE_INFINITY = 31, 248


@dataclass(frozen=True)
class Format:
    """How values are stored.

    Attributes:
        code_dtype: What the stored bytes are read and written as.
        encode: Maps a value, noise and, for a block format, the scale to a code.
        decode: Maps a code and, for a block format, the scale to a value.
        scale: For a block format, maps the block's largest finite magnitude to its scale.
    """

    dtype: torch.dtype
    code_dtype: torch.dtype
    resolution: float
    encode: Callable[..., Value]
    decode: Callable[..., Value]
    scale: Callable[[Value], Value] | None = None

    def store(
        self, value: Value, noise: Value, block_peak: Callable[[Value], Value]
    ) -> tuple[Value, Value | None]:
        """Return the codes of some values, and the scale of each one's block if there is one.

        Args:
            noise: From `rounding_noise`.
            block_peak: Gives each block's largest finite number.
        """
        if not self.scale:
            return self.encode(value, noise), None
        scale = self.scale(block_peak(single(value) if self is _SQUARE else abs(single(value))))
        return self.encode(value, noise, scale), scale


def rounding_noise(index: Value, seed: Value) -> Value:
    """Rounding bits from counters alone, so that replicas and thread counts agree.

    The golden-ratio stride spreads them evenly over a tensor. The offset is a hash (MurmurHash3's
    finaliser), which makes each entry's noise uniform and independent from step to step.

    Args:
        index: Each value's index in memory.
        seed: An integer that differs from step to step.
    """
    key = to_count(seed) * _GOLDEN
    for shift, multiplier in ((16, -0x7A143595), (13, -0x3D4D51CB)):
        key = (key ^ _top(key, 32 - shift)) * multiplier
    return index * _GOLDEN + (key ^ _top(key, 16))


def _top(bits: Value, count: int) -> Value:
    return (bits >> (32 - count)) & ((1 << count) - 1)


def _dither(value: Value, noise: Value, dropped: int) -> Value:
    """Return float32 bits that round without bias once their last few are dropped."""
    bits = minimum(to_bits(value), _QUIET_NAN)  # The largest NaNs would carry into the sign.
    return bits + _top(noise, dropped)


def _to_bfloat16(value: Value, noise: Value) -> Value:
    return _dither(value, noise, 16) >> 16


def _from_bfloat16(code: Value) -> Value:
    return from_bits(code << 16)


def _to_float16(value: Value, noise: Value) -> Value:
    # Lifting the subnormal values into the lowest binade gives them the same even spacing.
    magnitude = abs(value)
    lift = where(magnitude < 2.0**-14, 2.0**-14, 0.0)
    rounded = from_bits(_dither(magnitude + lift, noise, 13) & -(1 << 13)) - lift
    return from_bits(to_bits(rounded) | (to_bits(value) & _SIGN))


def _compand(value: Value, noise: Value, scale: Value) -> Value:
    """The leading bits of `1 + |value|/scale`: even steps near 0, then 8 to each doubling."""
    bits = to_bits(abs(value) * (1 / scale) + 1)
    return (bits + (_top(noise, _CODE_SHIFT) - _ONE)) >> _CODE_SHIFT


def _expand(code: Value, scale: Value, doublings: int) -> Value:
    """Undo `_compand`, at the top of float32's range, where the last 8 codes are not finite."""
    lifted = from_bits((code << _CODE_SHIFT) + (_EXPONENT - (doublings << 23)))
    return (lifted * 2.0 ** (doublings - 128) + -1.0) * scale  # A sum fuses with its product.


def _scale_below(doublings: int) -> Callable[[Value], Value]:
    """Leave room for the peak's own doubling, and for one that rounding may carry it into."""
    # A power of two keeps the grid still from step to step, so a slow average gathers little noise.
    factor = 2.0 ** (2 - doublings)
    return lambda peak: maximum(from_bits(to_bits(peak) & _EXPONENT) * factor, 2.0**-126)


def _encode_signed(value: Value, noise: Value, scale: Value) -> Value:
    code = minimum(_compand(value, noise, scale), _SIGNED_NAN)
    return where(value < 0, -code, code)


def _decode_signed(code: Value, scale: Value) -> Value:
    return from_bits(to_bits(_expand(abs(code), scale, _SIGNED_DOUBLINGS)) | (code & _SIGN))


def _encode_square(value: Value, noise: Value, scale: Value) -> Value:
    least = minimum(to_bits(abs(value)), 1)  # Steps are divided by these, so none rounds to zero.
    return clamp(_compand(value, noise, scale), least, _SQUARE_INFINITY)


def _decode_square(code: Value, scale: Value) -> Value:
    return _expand(code & 255, scale, _SQUARE_DOUBLINGS)


_HALVES = {
    torch.bfloat16: Format(torch.bfloat16, torch.int16, 2.0**-7, _to_bfloat16, _from_bfloat16),
    torch.float16: Format(torch.float16, torch.float16, 2.0**-10, _to_float16, lambda code: code),
}
_INT8 = torch.int8, torch.int8, 2.0**-3
_SIGNED = Format(*_INT8, _encode_signed, _decode_signed, _scale_below(_SIGNED_DOUBLINGS))
_SQUARE = Format(*_INT8, _encode_square, _decode_square, _scale_below(_SQUARE_DOUBLINGS))


def format_of(dtype: torch.dtype, is_square: bool = False) -> Format | None:
    """The format of values stored as `dtype`, or None if they are stored as they are computed."""
    if dtype == torch.int8:
        return _SQUARE if is_square else _SIGNED
    return _HALVES.get(dtype)


def scales_of(name: str) -> str:
    """The name under which the state holds a slot's block scales."""
    return f"{name}_scale"


def blocks_of(entries: slice) -> slice:
    """The blocks of a run of entries that starts with a block."""
    return slice(entries.start // BLOCK, -(-entries.stop // BLOCK))


def working_dtype(weight: torch.dtype) -> torch.dtype:
    """The type of the arithmetic, and of full-precision state."""
    return torch.promote_types(weight, torch.float32)
