"""torch's transformers have fused paths that read dense weights, and so must be left."""

from typing import Any

import torch
from torch import Tensor, nn

from wolfling.model.lazy import HasLazyWeight


def leave_fused_paths(model: nn.Module) -> bool:
    """Make transformers call their compressed layers, and return whether any did not already."""
    has_left = False
    layer: Any
    for layer in model.modules():
        if getattr(layer, "use_nested_tensor", False) and _holds_lazy_weight(layer):
            hook = layer.layers[-1].register_forward_hook(zero_padding, with_kwargs=True)
            vars(layer)["_padding_hook"] = hook
            layer.use_nested_tensor, has_left = False, True
        if getattr(layer, "activation_relu_or_gelu", 0) and _holds_lazy_weight(layer):
            vars(layer)["_fused_activation"] = layer.activation_relu_or_gelu
            layer.activation_relu_or_gelu, has_left = 0, True
    return has_left


def _holds_lazy_weight(model: nn.Module) -> bool:
    return any(isinstance(layer, HasLazyWeight) for layer in model.modules())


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
