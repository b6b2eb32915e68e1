"""Give a model's layers smaller tensors, and bring the attributes that state their sizes along."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

_ORIGINAL = "unshrunk_shapes"
"""The attribute in which a narrowed layer remembers its architecture, for `save_pruned`."""

_SIZES = {
    "in_features": [("weight", 1)],
    "out_features": [("weight", 0)],
    "num_features": [("weight", 0), ("running_mean", 0)],
    "num_parameters": [("weight", 0)],
    "embedding_dim": [("weight", 1)],
    "nx": [("weight", 0)],  # This and `nf` are those of Hugging Face's Conv1D.
    "nf": [("weight", 1)],
    "input_size": [("weight_ih_l0", 1), ("weight_ih", 1)],
    "hidden_size": [("weight_ih_l0", 0), ("weight_ih", 0)],
    "proj_size": [("weight_hr_l0", 0)],
}
"""A layer's attributes that follow an axis of one of its own tensors."""

_HEADS = (
    *("heads", "n_head", "n_heads", "num_attention_heads", "num_heads", "num_key_value_heads"),
    *("all_head_size", "attn_dim", "inner_dim", "split_size"),
)
"""An attention layer's attributes that follow the outputs of its first projection."""


def resize(model: nn.Module, shapes: Mapping[Tensor, torch.Size]) -> None:
    """Give these tensors of the model new shapes, in place. Their values are left unset.

    Each stays the same object, in the same memory format, so ties hold.
    """

    def ratio(tensor: Any, axis: int) -> Fraction:
        if not isinstance(tensor, Tensor) or tensor not in shapes or tensor.ndim <= axis:
            return Fraction(1)
        return Fraction(shapes[tensor][axis], tensor.shape[axis])

    for layer in model.modules():
        own = _own_tensors(layer)
        for name, source in _followers(layer, own).items():
            if type(size := vars(layer).get(name)) is int:
                setattr(layer, name, int(size * ratio(*source)))
        if resized := {name: tuple(t.shape) for name, t in own.items() if t in shapes}:
            setattr(layer, _ORIGINAL, resized | getattr(layer, _ORIGINAL, {}))
    for tensor, shape in shapes.items():
        options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
        tensor.grad, order = None, tensor.dim_order()
        if tensor.requires_grad:  # Only a change of type makes autograd forget the old shape.
            other = torch.float16 if tensor.dtype == torch.float32 else torch.float32
            tensor.data = tensor.new_empty(0, dtype=other)
        tensor.data = torch.empty_permuted(shape, order, **options)


def original_shapes(model: nn.Module) -> dict[Tensor, tuple[int, ...]]:
    """Return the shapes that the tensors which were resized had at first."""
    return {
        tensor: shapes[name]
        for layer in model.modules()
        if (shapes := vars(layer).get(_ORIGINAL))
        for name, tensor in _own_tensors(layer).items()
        if name in shapes
    }


def _own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return dict((*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)))


def _followers(layer: Any, own: dict[str, Tensor]) -> dict[str, tuple[Tensor | None, int]]:
    """Return the tensor and the axis that each of a layer's sizes follows."""
    followers: dict[str, tuple[Tensor | None, int]] = {
        name: (own[key], axis)
        for name, sources in _SIZES.items()
        for key, axis in sources
        if key in own
    }
    if hasattr(layer, "transposed") and (kernel := own.get("weight")) is not None:
        if layer.groups > 1:
            followers |= dict.fromkeys(("in_channels", "out_channels", "groups"), (kernel, 0))
        else:
            followers["out_channels"] = kernel, int(layer.transposed)
            followers["in_channels"] = kernel, int(not layer.transposed)
    if not isinstance(layer, nn.MultiheadAttention) and not vars(layer).keys().isdisjoint(_HEADS):
        for child in layer.modules():
            if isinstance(child, nn.Linear) or hasattr(child, "nf"):
                source = _own_tensors(child).get("weight"), int(hasattr(child, "nf"))
                return followers | dict.fromkeys(_HEADS, source)
    return followers
