"""Reading and writing one tensor's state in torch operations, whatever its format.

A slot with a number for each weight has the weights' shape. In int8 it comes with one float32
scale for each block, and the state says in which order of dimensions the blocks run, so that the
codes may be restrided freely. Codes are made and read in pieces, since each step of that
arithmetic takes four times their memory.
"""

import math
import weakref
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from wolfling._compat import tensors as private
from wolfling.engine.formats import BLOCK, Format, blocks_of, format_of, rounding_noise, scales_of
from wolfling.engine.strides import memory_order, permuted, pieces, real, unflatten
from wolfling.engine.traced_step import BLOCK_ORDER

Stored: TypeAlias = dict[str, Any]
"""One parameter's state, which holds only tensors and numbers."""

_pairs = WeakIdKeyDictionary()  # For some scales: their version, their codes and the codes'.


def read(state: Stored, name: str, dtype: torch.dtype, is_square: bool = False) -> Tensor:
    """Return a slot's values as `dtype`, however they are stored."""
    stored = real(state[name])
    if stored.dtype != torch.int8 or not (int8 := format_of(stored.dtype, is_square)):
        return stored.to(dtype)
    order, scales = unpack_order(state[BLOCK_ORDER]), state[scales_of(name)].to(stored.device)
    codes = permuted(stored, order).flatten()
    values = torch.empty_like(codes, dtype=dtype)
    for piece in pieces(codes):
        own = _for_each_entry(scales[blocks_of(piece)], piece)
        values[piece] = int8.decode(codes[piece].int(), own)
    return unflatten(values, stored, order)


def write(state: Stored, name: str, value: Tensor, rounded: Format | None, seed: float) -> None:
    """Store values in place, rounding them without bias if they have a format."""
    target = real(state[name])
    if rounded is None:
        target.copy_(value)
        return
    order, key = memory_order(target), torch.tensor(int(seed), device="cpu")
    values = permuted(value.expand_as(target), order).flatten()
    in_order = permuted(target.view(rounded.code_dtype), order)
    codes = in_order.contiguous()  # A copy only for weights that have gaps.
    for piece in pieces(target):
        index = torch.arange(piece.start, piece.stop, device=target.device).int()
        noise = rounding_noise(index, key)
        codes.view(-1)[piece], scales = rounded.store(values[piece].float(), noise, _block_peak)
        if scales is not None:
            state[scales_of(name)][blocks_of(piece)] = scales[::BLOCK]
    if codes is not in_order:
        in_order.copy_(codes)
    if rounded.scale:
        pair(state, name)


def _block_peak(x: Tensor) -> Tensor:
    peaks = pad(x.nan_to_num(0, 0, 0), (0, -len(x) % BLOCK)).view(-1, BLOCK).amax(1)
    return _for_each_entry(peaks, slice(0, len(x)))


def _for_each_entry(by_block: Tensor, entries: slice) -> Tensor:
    return by_block[:, None].expand(-1, BLOCK).flatten()[: entries.stop - entries.start]


def pair(state: Stored, name: str) -> None:
    """Note that a slot's int8 codes and scales belong together as they now are."""
    codes, scales = state[name], state[scales_of(name)]
    _pairs[scales] = private.version(scales), weakref.ref(codes), private.version(codes)


def has_left_its_scales(state: Stored, name: str) -> bool:
    """Tell whether a slot's int8 codes have been edited or replaced, and their scales have not."""
    codes, scales = state[name], state[scales_of(name)]
    if (known := _pairs.get(scales)) is None or known[0] != private.version(scales):
        return False
    return known[1]() is not codes or known[2] != private.version(codes)


def unguard(state: Stored, param: Tensor) -> None:
    """Drop the leading dimension of saved codes, in place. Some tools go past the loader."""
    for name, value in state.items():
        is_codes = isinstance(value, Tensor) and value.dtype == torch.int8
        if is_codes and value.shape == (1, *real(param).shape):
            state[name] = value[0]


def block_count(tensor: Tensor) -> int:
    return math.ceil(tensor.numel() / BLOCK)


def pack_order(order: list[int]) -> int:
    """An order of dimensions as one number, since a state holds only tensors and numbers."""
    return int.from_bytes(bytes(dim + 1 for dim in order))


def unpack_order(number: int) -> list[int]:
    return [digit - 1 for digit in number.to_bytes(math.ceil(number.bit_length() / 8))]
