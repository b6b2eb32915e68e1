"""What each of autograd's operations needs of each tensor that it saves.

Whatever is not listed here stays exact. That covers all that a gradient exponentiates or divides
by, such as log-probabilities, a norm's statistics and fused attention's queries and keys. It also
covers weights. A custom function may list in `ctx.may_round` the positions of those of its saved
tensors that its gradient is linear in.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from wolfling._compat.autograd import operation_of, saved_value
from wolfling.activations.encodings import (
    LINEAR,
    PROBABILITIES,
    RELU_MASK,
    SHAPE_ONLY,
    TWO_VALUED,
    Between,
    Encoding,
    Standardised,
    WindowIndices,
)
from wolfling.activations.formats import BLOCK
from wolfling.engine.strides import is_dense

Need: TypeAlias = Callable[[Any, Tensor], Encoding | None]
"""Given a node and a tensor that it has saved, says how that tensor may be kept."""

_COPIES = {
    *("ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Expand", "T", "Transpose"),
    *("Permute", "Squeeze", "Unsqueeze", "Select", "Slice", "Split", "SplitWithSizes", "Unbind"),
}
"""The operations whose result has the values of their operand."""


def _is_activation(x: Tensor) -> bool:
    """Whether a tensor is computed from weights, and is not a weight, an input or a cast of one."""
    node: Any = x.grad_fn
    while node is not None and operation_of(node) in _COPIES:
        node = node.next_functions[0][0]
    return x.is_floating_point() and node is not None and operation_of(node) != "AccumulateGrad"


def _values(node: Any, x: Tensor) -> Encoding | None:
    return LINEAR if _is_activation(x) else None


def _factor(node: Any, x: Tensor) -> Encoding | None:
    """A factor without a gradient may be a mask, as dropout's is on the CPU."""
    if not x.requires_grad and (x.is_floating_point() or x.dtype == torch.bool):
        return TWO_VALUED
    return _values(node, x)


def _base_of_power(node: Any, x: Tensor) -> Encoding | None:
    is_smooth = operation_of(node, numbered=True) == "Pow0"  # The exponent is a number.
    return _values(node, x) if is_smooth and saved_value(node, "exponent") in (2, 3, 4) else None


def _convolved(node: Any, x: Tensor) -> Encoding | None:
    """Only the weight's gradient reads a convolution's input."""
    is_frozen = node.next_functions[1][0] is None
    return SHAPE_ONLY if is_frozen else _values(node, x)


def _batch_normalised(node: Any, x: Tensor) -> Encoding | None:
    if saved_value(node, "training"):
        mean, inverse_deviation = saved_value(node, "result1"), saved_value(node, "result2")
    else:
        eps = saved_value(node, "eps" if operation_of(node) == "NativeBatchNorm" else "epsilon")
        mean = saved_value(node, "running_mean").detach().clone()
        inverse_deviation = (saved_value(node, "running_var").detach() + eps).rsqrt()
    shape = (-1, *[1] * (x.ndim - 2))
    return _normalised(node, x, mean.view(shape), inverse_deviation.view(shape), x.shape[2:])


def _layer_normalised(node: Any, x: Tensor) -> Encoding | None:
    statistics = saved_value(node, "result1"), saved_value(node, "result2")
    return _normalised(node, x, *statistics, saved_value(node, "normalized_shape"))


def _group_normalised(node: Any, x: Tensor) -> Encoding | None:
    channels = x.shape[1] // saved_value(node, "group")
    shape = (*x.shape[:2], *[1] * (x.ndim - 2))
    mean, inverse_deviation = (
        saved_value(node, name).detach().repeat_interleave(channels, -1).view(shape)
        for name in ("result1", "result2")
    )
    return _normalised(node, x, mean, inverse_deviation, (channels, *x.shape[2:]))


def _normalised(
    node: Any, x: Tensor, mean: Tensor, inverse_deviation: Tensor, last_sizes: Any
) -> Encoding | None:
    """`last_sizes` are those of the last dimensions, over which the statistics stay the same."""
    if not (_is_activation(x) and is_dense(x)):
        return None
    if x.is_contiguous() and math.prod(last_sizes) % BLOCK == 0:  # No block spans two of them.
        return LINEAR
    return Standardised(x.shape, x.stride(), mean.detach(), inverse_deviation.detach())


def _window_indices(node: Any, indices: Tensor) -> Encoding | None:
    if not is_dense(indices):
        return None
    dims = 3 if "3D" in operation_of(node) else 2

    def option(name: str) -> list[int]:
        given = list(saved_value(node, name) or saved_value(node, "kernel_size"))
        return given * (dims // len(given))

    starts, reach = indices.new_zeros(()), 0
    pooled_sizes, sizes = indices.shape[-dims:], saved_value(node, "self").shape[-dims:]
    options = map(option, ("kernel_size", "stride", "padding", "dilation"))
    for count, size, kernel, stride, padding, dilation in zip(
        pooled_sizes, sizes, *options, strict=True
    ):
        firsts = torch.arange(count, device=indices.device) * stride - padding
        starts = starts[..., None] * size + firsts
        reach = reach * size + (kernel - 1) * dilation
    return WindowIndices(indices.shape, indices.stride(), starts, reach)


def _always(encoding: Encoding) -> Need:
    return lambda node, x: encoding


def _inside_bounds(node: Any, x: Tensor) -> Encoding:
    return Between(float(saved_value(node, "min_val")), float(saved_value(node, "max_val")))


def _above_threshold(node: Any, x: Tensor) -> Encoding:
    return Between(float(saved_value(node, "threshold")))


_SHAPE, _MASK, _SIGN = _always(SHAPE_ONLY), _always(TWO_VALUED), _always(Between(0.0))

_TABLE: dict[str, dict[str, Need]] = {
    # The second matrix of a product of two is the weight, wherever it has come from.
    "Mm": {"self": _values},
    "Addmm": {"mat1": _values},
    "Linear": {"input": _values},
    "Bmm": {"self": _values, "mat2": _values},
    "Baddbmm": {"batch1": _values, "batch2": _values},
    "Convolution": {"input": _convolved},
    "Mul": {"self": _factor, "other": _factor},
    "Pow": {"self": _base_of_power},
    "NativeBatchNorm CudnnBatchNorm MiopenBatchNorm": {"input": _batch_normalised},
    "NativeLayerNorm": {"input": _layer_normalised},
    "NativeGroupNorm": {"input": _group_normalised},
    "FusedRmsNorm": {"input": _values},
    "Relu": {"result": _always(RELU_MASK)},
    "LeakyRelu": {"self": _SIGN, "result": _SIGN},
    "Hardtanh": {"self": _inside_bounds},  # ReLU6 is one.
    "Hardsigmoid": {"self": _always(Between(-3.0, 3.0))},
    "Threshold": {"self": _above_threshold},
    "Gelu Silu Mish Hardswish Softplus Glu PreluKernel": {"self": _values},
    "Elu Celu": {"self": _values, "result": _values},
    "Tanh": {"result": _values},
    "Sigmoid Softmax SafeSoftmax": {"result": _always(PROBABILITIES)},
    "ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention "
    "ScaledDotProductEfficientAttention ScaledDotProductCudnnAttention": {
        "value": _values,
        "output": _values,
    },
    "NativeDropout": {"result1": _MASK},
    "MaskedFill": {"mask": _MASK},
    "Where": {"condition": _MASK},
    "MaxPool2DWithIndices MaxPool3DWithIndices": {"result1": _window_indices, "self": _SHAPE},
    "AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D AdaptiveMaxPool2D AdaptiveMaxPool3D "
    "ReflectionPad1D ReflectionPad2D ReplicationPad1D ReplicationPad2D": {"self": _SHAPE},
}

_BY_OPERATION = {name: needs for names, needs in _TABLE.items() for name in names.split()}


def needs_of(node: Any) -> Mapping[Any, Need]:
    """Return a node's needs, by the name or the number under which it has saved each tensor."""
    if operation := operation_of(node):
        return _BY_OPERATION.get(operation, {})
    return dict.fromkeys(getattr(node, "may_round", ()), _values)
