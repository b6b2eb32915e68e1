"""Turns weights that are computed on each call into plain ones."""

import contextlib

from torch import nn
from torch.nn.utils import parametrize, prune


def bake_weights(model: nn.Module) -> None:
    """Apply torch's pruning masks, weight norms and parametrizations for good, in place."""
    for layer in list(model.modules()):
        for name in [name for name, _ in layer.named_buffers(recurse=False)]:
            if name.endswith("_mask"):
                with contextlib.suppress(ValueError):  # The buffer is not one of torch's masks.
                    prune.remove(layer, name.removesuffix("_mask"))
        for remove in (nn.utils.remove_weight_norm, nn.utils.remove_spectral_norm):
            with contextlib.suppress(ValueError):  # The layer has no such norm.
                remove(layer)
        if parametrize.is_parametrized(layer):
            # `remove_parametrizations` would edit a class that the original layer shares.
            tensors = {name: getattr(layer, name) for name in layer.parametrizations}  # type: ignore[union-attr]
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            del layer.parametrizations
            for name, tensor in tensors.items():
                layer.register_parameter(name, nn.Parameter(tensor.detach(), requires_grad=False))
