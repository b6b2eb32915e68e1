"""One tensor's state in memory: creating it, checking it, and converting its formats.

A state is a dictionary of tensors and numbers. A slot with a number per weight has the weights'
shape. In int8 it comes with `<name>_scale`, one float32 per block, and the state's `block_order`
says in which order of dimensions the blocks run, so that the codes may be restrided freely.
"""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from wolfling.engine.formats import BLOCK, Format, finite_magnitude, format_of, noise, working_dtype
from wolfling.engine.program import Program
from wolfling.rules.base import Options, Slot

Stored: TypeAlias = dict[str, Any]


def real(tensor: Tensor) -> Tensor:
    """View complex numbers as pairs of reals."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions whose size is not 1, from the longest stride to the shortest."""
    spread = (dim for dim, size in enumerate(tensor.shape) if size != 1)
    return sorted(spread, key=tensor.stride, reverse=True)


def in_order(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.permute([dim for dim in range(tensor.ndim) if dim not in order] + order)


def is_dense(tensor: Tensor) -> bool:
    """Whether the entries fill one stretch of memory, in some order, with no gap or repeat."""
    return tensor.is_contiguous() or in_order(tensor, memory_order(tensor)).is_contiguous()


def same_layout(one: Tensor, other: Tensor) -> bool:
    if one.stride() == other.stride():
        return True
    strides = zip(one.shape, one.stride(), other.stride(), strict=True)
    return all(size < 2 or first == second for size, first, second in strides)


def read(state: Stored, name: str, kind: str, dtype: torch.dtype) -> Tensor:
    """Return a slot's values as `dtype`, however they are stored."""
    stored = real(state[name])
    blocks = format_of(stored.dtype, kind)
    if not (blocks and blocks.decode):
        return stored.to(dtype)
    scales = state[f"{name}_scale"].repeat_interleave(BLOCK)[: stored.numel()]
    spread = _spread(scales.to(stored.device), stored, _unpack(state["block_order"]))
    return blocks.decode(stored.int(), spread).to(dtype)


def write(state: Stored, name: str, value: Tensor, small: Format | None) -> None:
    """Store values in place, rounding them without bias if their format is `small`."""
    target = real(state[name])
    if small:
        order = memory_order(target)
        index = torch.arange(target.numel(), dtype=torch.int32, device=target.device)
        step = index.new_tensor(int(state.get("step", 0)) % 2**31)
        value = in_order(value.float().view_as(target), order).flatten()
        scales = []
        if small.scale:
            magnitudes = pad(finite_magnitude(value).nan_to_num(0), (0, -len(value) % BLOCK))
            state[f"{name}_scale"].copy_(small.scale(magnitudes.view(-1, BLOCK).amax(1)))
            scales.append(state[f"{name}_scale"].repeat_interleave(BLOCK)[: len(value)])
        value = _spread(small.encode(value, noise(index, step), *scales), target, order)
    target.copy_(value.view_as(target))


def check(state: Stored, param: Tensor, slots: dict[str, Slot]) -> None:
    """Raise `ValueError` if `state` cannot belong to `param`."""
    for name in slots.keys() & state.keys():
        if state[name] is None:  # As torch's SGD leaves its buffer.
            continue
        stored = torch.as_tensor(state[name])
        if slots[name].kind == "scalar":
            if stored.numel() != 1:
                raise ValueError(f"its {name!r} must be one number, not {stored.numel()}")
        elif real(stored).shape != real(param).shape:
            raise ValueError(
                f"its shape is {tuple(param.shape)}, but its {name!r} has {tuple(stored.shape)}"
            )
        elif stored.dtype == torch.int8 and (
            sorted(_unpack(state.get("block_order", 0))) != sorted(memory_order(stored))
            or torch.as_tensor(state.get(f"{name}_scale", ())).shape != (_blocks(stored),)
        ):
            raise ValueError(f"its int8 {name!r} lacks the block scales that belong to it")


def conform(state: Stored, param: Tensor, program: Program, o: Options) -> None:
    """Give `state` every slot of `program`, in its format and the weights' layout and device.

    Whatever it holds already keeps its values, be it from torch, a checkpoint or another layout.
    """
    weight, dtype = real(param), working_dtype(program.dtype)
    before, order = dict(state), _pack(memory_order(weight))
    for name, slot in program.slots.items():
        start = getattr(o, slot.start) if isinstance(slot.start, str) else slot.start
        stored, small = before.get(name), program.formats.get(name)
        if slot.kind == "scalar":
            # A float32 count would stop at 2^24.
            wanted = torch.float64 if name == "step" else dtype
            if not (isinstance(stored, Tensor) and stored.is_cpu and stored.dtype == wanted):
                number = float(start if stored is None else stored)
                state[name] = torch.tensor(number, dtype=wanted, device="cpu")
            continue
        like, wanted = (weight, small.dtype) if small else (param, working_dtype(param.dtype))
        has_blocks = bool(small and small.scale)
        if (
            stored is not None
            and (stored.dtype, stored.device, stored.shape) == (wanted, like.device, like.shape)
            and (same_layout(stored, like) or not is_dense(like))
            and is_dense(stored)
            and (not has_blocks or _has_blocks_in_place(before, name, order))
        ):
            continue
        state[name] = torch.zeros_like(like, dtype=wanted)
        state.pop(f"{name}_scale", None)
        if has_blocks:
            state[f"{name}_scale"] = weight.new_ones(_blocks(weight), dtype=torch.float32)
            state["block_order"] = _pack(memory_order(state[name]))
        if stored is not None:
            write(state, name, read(before, name, slot.kind, dtype).to(like.device), small)
        elif start:
            write(state, name, torch.full_like(weight, start, dtype=dtype), small)


def _has_blocks_in_place(state: Stored, name: str, order: int) -> bool:
    codes, scales = state[name], state[f"{name}_scale"]
    return (
        state["block_order"] == order == _pack(memory_order(codes))
        and (scales.dtype, scales.device) == (torch.float32, codes.device)
        and scales.is_contiguous()
    )


def _blocks(tensor: Tensor) -> int:
    return math.ceil(tensor.numel() / BLOCK)


def _spread(flat: Tensor, like: Tensor, order: list[int]) -> Tensor:
    """Undo `in_order(like, order).flatten()`."""
    spread = flat.view([like.shape[dim] for dim in order])
    return spread.permute([order.index(dim) for dim in sorted(order)]).reshape(like.shape)


def _pack(order: list[int]) -> int:
    """An order of dimensions as one number, since a state holds only tensors and numbers."""
    return int.from_bytes(bytes(dim + 1 for dim in order))


def _unpack(number: int) -> list[int]:
    return [digit - 1 for digit in number.to_bytes(math.ceil(number.bit_length() / 8))]
