"""torch's transformers have fused paths that read dense weights, and so must be left."""

from typing import Any

import torch
from torch import Tensor, nn

from wolfling.layers.attention import SplitAttention
from wolfling.layers.base import SparseLayer
from wolfling.model.replacing import Edits


def leave_fused_paths(model: nn.Module) -> bool:
    """Make transformers call their sparse layers, and return whether any did not already."""
    encoders: list[Any] = [m for m in model.modules() if isinstance(m, nn.TransformerEncoder)]
    nesting = [encoder for encoder in encoders if encoder.use_nested_tensor]
    switches = {
        layer: layer.activation_relu_or_gelu
        for layer in model.modules()
        if isinstance(layer, nn.TransformerEncoderLayer)
    }
    sparse = {layer for layer in model.modules() if isinstance(layer, SparseLayer | SplitAttention)}
    has_left = Edits().leave_fused_paths(model, sparse)
    for layer, switch in switches.items():
        if layer.activation_relu_or_gelu != switch:
            vars(layer)["_fused_activation"] = switch
    for encoder in nesting:
        if not encoder.use_nested_tensor:
            last = encoder.layers[-1]
            encoder._padding_hook = last.register_forward_hook(zero_padding, with_kwargs=True)
    return has_left


def return_to_fused_path(layer: Any) -> None:
    """Undo `leave_fused_paths` for one layer, of any class."""
    if hook := vars(layer).pop("_padding_hook", None):
        hook.remove()
        layer.use_nested_tensor = True
    if switch := vars(layer).pop("_fused_activation", None):
        layer.activation_relu_or_gelu = switch


def zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """Write zeros at padded positions whenever `nn.TransformerEncoder`'s fused path would."""
    mask = kwargs.get("src_key_padding_mask")
    if mask is None or kwargs.get("src_mask") is not None or output.dim() != 3:
        return output
    if layer.training or output.requires_grad or torch.compiler.is_compiling():
        return output
    if not torch.backends.mha.get_fastpath_enabled():
        return output
    is_padding = mask != 0
    is_at_the_end = (is_padding[:, :-1] <= is_padding[:, 1:]).all()
    return output.masked_fill((is_padding & is_at_the_end)[..., None], 0)
