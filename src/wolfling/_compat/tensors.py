"""Private parts of tensors and of the modes that they are computed in."""

import ctypes
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

VERSION = "_version"
"""The attribute that counts a tensor's edits in place."""

set_grad_enabled = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)
"""As `torch.set_grad_enabled`, which would add a twentieth to a small model's step."""


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else getattr(tensor, VERSION, 0)


def _without_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("cuda" if torch.is_autocast_enabled() else "cpu", enabled=False)


without_autocast = getattr(torch._C, "_DisableAutocast", _without_autocast)


def local_tensor(sharded: Any) -> Tensor:
    """Return a DTensor's part in this process, which shares its memory."""
    return sharded._local_tensor if hasattr(sharded, "_local_tensor") else sharded.to_local()


def has_own_memory(tensor: Tensor) -> bool:
    """Whether a tensor is strided memory, and not a wrapper or a subclass that acts differently."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) or not (
        has_torch_function_unary(tensor)
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    )
    return is_ordinary and tensor.layout == torch.strided and _has_storage(tensor)


def _has_public_storage(tensor: Tensor) -> bool:
    try:
        return bool(tensor.untyped_storage().data_ptr() >= 0)
    except (RuntimeError, NotImplementedError):
        return False


_has_storage = getattr(torch._C, "_has_storage", _has_public_storage)


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether a tensor's memory holds its values as they are."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    if is_lazy or not has_own_memory(tensor):
        return False
    return bool(tensor.data_ptr()) or tensor.is_meta or not tensor.numel()


class Offsets(NamedTuple):
    """Where a Python tensor holds its type and its C++ tensor, and that one its dispatch keys."""

    type: int
    handle: int
    keys: int


@cache
def tensor_offsets() -> Offsets:
    """Find each offset as the only one at which several different tensors hold what they should.

    Raises:
        AttributeError: If torch lacks a private name that tells what they should hold.
        LookupError: If no offset fits, or several do.
    """
    complex_ = torch.ones(2, dtype=torch.complex64, device="cpu")
    samples = [nn.Parameter(complex_.real), complex_.conj(), complex_.to("meta")]

    def find(what: str, addresses: list[int], values: list[int], size: int) -> int:
        fitting = [
            offset
            for offset in range(0, size, 8)
            if [ctypes.c_uint64.from_address(one + offset).value for one in addresses] == values
        ]
        if len(fitting) != 1:
            raise LookupError(f"{len(fitting)} offsets hold a tensor's {what}")
        return fitting[0]

    outer, inner = [id(x) for x in samples], [x._cdata for x in samples]
    keys = [torch._C._dispatch_keys(x).raw_repr() for x in samples]
    return Offsets(
        type=find("type", outer, [id(type(x)) for x in samples], object.__basicsize__),
        handle=find("C++ object", outer, inner, Tensor.__basicsize__),
        keys=find("dispatch keys", inner, keys, 184),  # No more than the C++ object's size.
    )


def tensor_without_memory(cls: type[Tensor], like: Tensor) -> Any:
    """Return an instance of a subclass whose `__torch_dispatch__` gets every operation on it."""
    options = {"strides": like.stride(), "dtype": like.dtype, "device": like.device}
    return Tensor._make_wrapper_subclass(cls, like.shape, **options)  # type: ignore[arg-type]


def sparse_rows(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse tensor's indices and values as plain memory, without merging repeats."""
    return sparse._indices().contiguous(), sparse._values().resolve_neg().contiguous()


def foreach(name: str) -> Any:
    """Return torch's multi-tensor form of an operation, such as `"add_"`."""
    return getattr(torch, f"_foreach_{name}")


def copies(tensor: Tensor, count: int) -> list[Tensor]:
    """Clone a tensor many times in one call."""
    return list(foreach("mul")([tensor] * count, [tensor.new_ones(())] * count))


def is_flattened_by_fsdp(param: Tensor) -> bool:
    return bool(getattr(param, "_fsdp_flattened", False))
