"""Checks one tensor's state, and brings it into the form that its step needs."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wolfling.engine import shards, stored
from wolfling.engine.formats import scales_of, working_dtype
from wolfling.engine.stored import Stored
from wolfling.engine.strides import is_dense, memory_order, real, same_layout
from wolfling.engine.traced_step import BLOCK_ORDER, TracedStep
from wolfling.rules.base import Slot
from wolfling.rules.state import COUNTER

COUNTER_HEADROOM = 2**23
"""A count is a float32, as in torch, until it has only this many exact steps left."""


def check(state: Stored, param: Tensor, slots: Mapping[str, Slot]) -> None:
    """Raise `ValueError` if `state` cannot belong to `param`."""
    for name in slots.keys() & state.keys():
        value, shape = state[name], slots[name].shape
        if value is None:  # As torch's SGD leaves its buffer.
            continue
        if shape == "scalar" and isinstance(value, numbers.Real):
            continue
        if not isinstance(value, Tensor):
            raise ValueError(f"its {name!r} is a {type(value).__name__}, not a tensor")
        if shape == "scalar" and (value.numel() != 1 or value.is_complex()):
            raise ValueError(f"its {name!r} must be one real number, not {value.numel()}")
        if shape == "weights":
            _check_field(state, name, param)


def _check_field(state: Stored, name: str, param: Tensor) -> None:
    value, scales = state[name], state.get(scales_of(name))
    if value.shape != param.shape and real(value).shape != real(param).shape:
        raise ValueError(
            f"its shape is {tuple(param.shape)}, but its {name!r} has {tuple(value.shape)}"
        )
    if value.dtype == torch.int8:
        order = state.get(BLOCK_ORDER)
        if not (
            isinstance(scales, Tensor)
            and scales.shape == (stored.block_count(value),)
            and isinstance(order, int)
            and order >= 0
            and sorted(stored.unpack_order(order)) == sorted(memory_order(value))
        ):
            raise ValueError(f"its int8 {name!r} lacks the block scales that belong to it")
    elif not (value.is_floating_point() or value.is_complex()):
        raise ValueError(f"its {name!r} is {value.dtype}, not floating point")
    is_cast = value.dtype != torch.int8
    if scales is not None and (is_cast or stored.has_left_its_scales(state, name)) and value.any():
        raise ValueError(
            f"its {name!r} holds int8 codes, not values, and has been cast or edited apart from "
            "their block scales: use state_dtype=torch.bfloat16 for state that you edit"
        )


def conform(state: Stored, param: Tensor, step: TracedStep, options: Mapping[str, Any]) -> None:
    """Give `state` all that `step` needs, in its format and the weights' layout and device.

    Whatever it holds already keeps its values, be it from torch, a checkpoint or another layout.
    The new entries arrive together, so an interruption leaves the state as it was.
    """
    new: Stored = {name: state.get(name, 0) for name in step.spec.method.metadata}
    for name, slot in step.slots.items():
        start = options.get(slot.start, slot.start) if isinstance(slot.start, str) else slot.start
        if slot.shape == "scalar":
            new[name] = _scalar(name, state.get(name), start, step)
        elif slot.shape == "weights":
            new |= _field(state, name, param, start, step)
        elif (shape := slot.shape(real(param).shape)) is not None:
            fresh = shards.local(param).new_zeros(shape, dtype=step.working)
            held = state.get(name)
            new[name] = held.to(fresh) if held is not None and held.shape == shape else fresh
    for name, value in new.items() if state else ():
        held = shards.local(state.get(name))
        if state.get(name) is not value and isinstance(held, Tensor) and _is_shared(held):
            raise ValueError(
                f"its {name!r} is in shared memory, but not in the dtype and layout that the step "
                "needs: take a step at lr=0 first, and share the state that this leaves"
            )
    state.update(new)
    for name in state.keys() & {scales_of(name) for name in step.slots if name not in step.codes}:
        del state[name]
    for name in step.codes:
        stored.pair(state, name)


def _scalar(name: str, held: Any, start: float, step: TracedStep) -> Tensor:
    wanted = step.working
    is_placed = isinstance(held, Tensor) and held.is_cpu and not held.is_inference()
    value = float(start if held is None else held)
    if name == COUNTER:
        is_wide = is_placed and held.dtype == torch.float64
        is_late = value >= 2**24 - COUNTER_HEADROOM and not (is_placed and _is_shared(held))
        wanted = torch.float64 if is_late or (is_wide and _is_shared(held)) else torch.float32
    if is_placed and held.dtype == wanted:
        return held
    return torch.full((), value, dtype=wanted, device="cpu")


def _field(state: Stored, name: str, param: Tensor, start: Any, step: TracedStep) -> Stored:
    """Return a slot that has the weights' shape, with its block scales, unless it is in form."""
    rounded, weight, held = step.formats.get(name), shards.local(param), state.get(name)
    like, dtype = (real(weight), rounded.dtype) if rounded else (weight, working_dtype(param.dtype))
    has_blocks = name in step.codes
    if held is not None and shards.placed_alike(held, param):
        part = shards.local(held)
        if (
            (part.dtype, part.device, part.shape) == (dtype, like.device, like.shape)
            and part.layout == torch.strided
            and (same_layout(part, like) or not is_dense(like))
            and is_dense(part)
            and not part.is_inference()
            and (not has_blocks or _has_blocks_in_place(state, name, like))
        ):
            return {}
    new: Stored = {name: torch.zeros_like(like, dtype=dtype)}
    if has_blocks:
        new[scales_of(name)] = like.new_ones(stored.block_count(like), dtype=torch.float32)
        new[BLOCK_ORDER] = stored.pack_order(memory_order(new[name]))
    values = None
    if held is not None:
        source = state | {name: shards.part_of(held, param).to_dense()}
        values = stored.read(source, name, step.working, step.slots[name].is_square).to(like.device)
    elif start:
        values = real(weight) if start == "weight" else like.new_full((), start, dtype=step.working)
    if values is not None:
        stored.write(new, name, values, rounded, float(state.get(COUNTER) or 0))
    return new | {name: shards.spread(new[name], param)}


def _has_blocks_in_place(state: Stored, name: str, like: Tensor) -> bool:
    codes, scales = state[name], state[scales_of(name)]
    orders = [memory_order(codes), memory_order(like), stored.unpack_order(state[BLOCK_ORDER])]
    return (
        orders[0] == orders[1] == orders[2]
        and (scales.dtype, scales.device) == (torch.float32, codes.device)
        and scales.is_contiguous()
    )


def _is_shared(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.is_shared()
