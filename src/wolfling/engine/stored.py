"""Reading and writing one tensor's state in torch operations, whatever its format.

A slot with a number for each weight has the weights' shape. In int8 it comes with one float32
scale for each block, and the state says in which order of dimensions the blocks run, so that the
codes may be restrided freely.
"""

import math
import weakref
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from wolfling._compat import tensors as private
from wolfling.engine.formats import BLOCK, Format, format_of, rounding_noise, scales_of
from wolfling.engine.strides import memory_order, permuted, real, unflatten
from wolfling.engine.traced_step import BLOCK_ORDER

Stored: TypeAlias = dict[str, Any]
"""One parameter's state, which holds only tensors and numbers."""

_pairs = WeakIdKeyDictionary()  # For some scales: their version, their codes and the codes'.


def read(state: Stored, name: str, dtype: torch.dtype, is_square: bool = False) -> Tensor:
    """Return a slot's values as `dtype`, however they are stored."""
    stored = real(state[name])
    if stored.dtype != torch.int8 or not (blocks := format_of(stored.dtype, is_square)):
        return stored.to(dtype)
    scales = state[scales_of(name)].repeat_interleave(BLOCK)[: stored.numel()]
    scales = unflatten(scales.to(stored.device), stored, unpack_order(state[BLOCK_ORDER]))
    return blocks.decode(stored.int(), scales).to(dtype)


def write(state: Stored, name: str, value: Tensor, rounded: Format | None, seed: float) -> None:
    """Store values in place, rounding them without bias if they have a format."""
    target = real(state[name])
    if rounded is None:
        target.copy_(value)
        return
    order, count = memory_order(target), target.numel()
    value = permuted(value.float().expand_as(target), order).flatten()
    index = torch.arange(count, dtype=torch.int32, device=target.device)

    def block_peak(x: Tensor) -> Tensor:
        peaks = pad(x.nan_to_num(0, 0, 0), (0, -count % BLOCK)).view(-1, BLOCK).amax(1)
        return peaks.repeat_interleave(BLOCK)[:count]

    noise = rounding_noise(index, torch.tensor(int(seed), device="cpu"))
    codes, scales = rounded.store(value, noise, block_peak)
    target.view(rounded.code_dtype).copy_(unflatten(codes, target, order))
    if scales is not None:
        state[scales_of(name)].copy_(scales[::BLOCK])
        pair(state, name)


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


def guarded(state: Stored) -> Stored:
    """Give int8 codes a leading dimension, so that torch fails where it takes them for values."""
    return {name: x[None] if scales_of(name) in state else x for name, x in state.items()}


def unguard(state: Stored, param: Tensor) -> None:
    """Undo `guarded`, in place. Some tools copy a checkpoint's state past the loader."""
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
