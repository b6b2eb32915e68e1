"""The private names of torch's that the sparse layers use."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_keys_of = torch._C._dispatch_keys
_transforms_active = torch._C._are_functorch_transforms_active
_count_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing


def _dispatch_keys(x: Tensor) -> int:
    return _keys_of(x).raw_repr()


def _ordinary_keys(inference: bool) -> int:
    with torch.inference_mode(inference):
        return _dispatch_keys(torch.empty(1, device="cpu"))


_ORDINARY = _ordinary_keys(False), _ordinary_keys(True)


def is_in_memory(x: Tensor) -> bool:
    """Tell whether a tensor's numbers lie at its address, on the CPU, as its strides say."""
    return _dispatch_keys(x) in _ORDINARY


def is_plain_call(x: Tensor) -> bool:
    """`is_in_memory(x)`, and neither `is_transforming()` nor `is_watched()`, in half the time."""
    if _transforms_active() or forward_ad._current_level >= 0 or _count_modes() or _is_tracing():
        return False
    return _keys_of(x).raw_repr() in _ORDINARY


def is_transforming() -> bool:
    """Tell whether a transform of `torch.func`, or forward differentiation, is under way."""
    return _transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Tell whether a tracer or a dispatch mode, such as that of fake tensors, sees operations."""
    return bool(_count_modes()) or _is_tracing()


def sparse_tensors(layer: nn.Module) -> tuple[Any, Any, Any, Any]:
    """Return `values`, `columns`, `row_starts` and `bias`. As attributes, they are slow."""
    parameters, buffers = layer._parameters, layer._buffers
    try:
        return parameters["values"], buffers["columns"], buffers["row_starts"], parameters["bias"]
    except KeyError:  # A hook or a parametrization computes one of them.
        return layer.values, layer.columns, layer.row_starts, layer.bias


def stamp(first: Tensor, second: Tensor) -> tuple[int, ...]:
    """Return numbers that change when either tensor is moved or edited in place."""
    try:
        return first.data_ptr(), second.data_ptr(), first._version, second._version
    except RuntimeError:  # Tensors made in inference mode count no edits.
        return first.data_ptr(), second.data_ptr()


def edge_padding(convolution: Any) -> list[int]:
    """Return what a convolution gives `functional.pad` when its padding is not zeros."""
    return convolution._reversed_padding_repeated_twice


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the model that `torch.compile` has wrapped, or else this one."""
    return model._modules.get("_orig_mod") or model
