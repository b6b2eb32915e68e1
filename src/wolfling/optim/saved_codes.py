"""Saves int8 state so that no loader takes its codes for values.

`torch.optim` casts a checkpoint's state to the weights' dtype. So codes are saved with a leading
dimension of 1, on which its step fails. `torch.distributed.checkpoint` casts too, and reads only
the entries that the live optimizer has, which may not include the scales. It is given the values,
in bfloat16, from which the scales recover the codes exactly.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wolfling.engine import stored
from wolfling.engine.formats import BLOCK, format_of, scales_of
from wolfling.engine.stored import Stored
from wolfling.engine.strides import unflatten
from wolfling.engine.traced_step import BLOCK_ORDER
from wolfling.methods.spec import StepSpec
from wolfling.rules.base import Slot

_TO_NEAREST = -(2**31)
"""The rounding noise that adds half a step."""
_PEAK_CODES = {False: (104, 112), True: (232, 240)}
"""The least and the greatest code of a block's largest entry, for signed values and for squares."""


def names_in(state: Any) -> list[str]:
    """Return the entries of one parameter's state that hold int8 codes."""
    if not isinstance(state, dict) or BLOCK_ORDER not in state:
        return []
    return [
        name
        for name, value in state.items()
        if isinstance(value, Tensor) and value.dtype == torch.int8 and scales_of(name) in state
    ]


def guarded(state: Stored) -> Stored:
    """Give the codes their leading dimension, which `stored.unguard` takes away."""
    return state | {name: state[name][None] for name in names_in(state)}


def as_values(state: Stored, spec: StepSpec) -> Stored:
    """Replace the codes by their values."""
    values = {}
    for name in names_in(state):
        slot = spec.for_tensor(state[name]).slots.get(name)
        values[name] = stored.read(state, name, torch.bfloat16, bool(slot and slot.is_square))
        values[scales_of(name)] = state[scales_of(name)].clone()  # A load overwrites these.
    return state | values


def from_values(state: Stored, slots: Mapping[str, Slot]) -> None:
    """Undo `as_values`, in place, wherever the scales have been loaded too.

    Earlier releases saved the codes themselves, which arrive here cast to floating point.

    Raises:
        ValueError: If such codes have come without their scales.
    """
    for name, slot in slots.items():
        values = state.get(name)
        if slot.shape != "weights" or type(values) is not Tensor or not values.is_floating_point():
            continue
        scales = state.get(scales_of(name))
        has_scales = isinstance(scales, Tensor) and scales.numel() == stored.block_count(values)
        if _are_cast_codes(values, slot.is_square):
            if not has_scales:
                raise ValueError(
                    f"its {name!r} holds int8 codes, whose scales torch.distributed.checkpoint has "
                    "not read: build the optimizer with state_dtype=torch.int8, and load again"
                )
            state[name] = values.to(torch.int8)
        elif has_scales:
            state[name] = _nearest_codes(state, name, slot.is_square)


def _are_cast_codes(values: Tensor, is_square: bool) -> bool:
    """Tell codes from values: they are all small integers, and reach the top of their range."""
    if values.is_meta or not values.numel() or not torch.equal(values, values.to(torch.int8)):
        return False
    codes = values.int() & 255 if is_square else values.int().abs()
    least, greatest = _PEAK_CODES[is_square]
    return bool(((codes >= least) & (codes <= greatest)).any())


def _nearest_codes(state: Stored, name: str, is_square: bool) -> Tensor:
    values, blocks = state[name], format_of(torch.int8, is_square)
    assert blocks
    scales = state[scales_of(name)].repeat_interleave(BLOCK)[: values.numel()]
    scales = unflatten(scales, values, stored.unpack_order(state[BLOCK_ORDER]))
    noise = values.new_full((), _TO_NEAREST, dtype=torch.int32)
    return blocks.encode(values.float(), noise, scales).to(torch.int8)
