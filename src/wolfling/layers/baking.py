"""Turns weights that are computed on each call into plain ones."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from wolfling.model.computed import Computation, sources

_REMOVERS: dict[Computation, Any] = {
    Computation.MASK: prune.remove,
    Computation.WEIGHT_NORM: nn.utils.remove_weight_norm,
    Computation.SPECTRAL_NORM: nn.utils.remove_spectral_norm,
}


@torch.no_grad()
def bake_weights(model: nn.Module) -> None:
    """Apply torch's pruning masks, weight norms and parametrizations for good, in place.

    Layers that computed their weights from one tensor stay tied only if the results are equal.
    """
    results: dict[Tensor, list[Tensor]] = defaultdict(list)
    for layer in list(model.modules()):
        computed = {source.name: source for source in sources(layer) if source.computation}
        baked = _unparametrize(layer) if parametrize.is_parametrized(layer) else {}
        for name, source in computed.items():
            if source.computation in _REMOVERS:
                if source.computation is Computation.MASK:  # torch would mask it for all holders.
                    setattr(layer, f"{name}_orig", nn.Parameter(source.tensor.clone()))
                _REMOVERS[source.computation](layer, name)
                baked[name] = getattr(layer, name)
        for name, tensor in baked.items():
            if name not in computed:  # It is computed from buffers alone.
                layer.register_buffer(name, tensor)
                continue
            origin = computed[name].tensor
            equals = (other for other in (origin, *results[origin]) if torch.equal(other, tensor))
            weight = next(equals, nn.Parameter(tensor.detach(), origin.requires_grad))
            results[origin].append(weight)
            setattr(layer, name, weight)


def _unparametrize(layer: Any) -> dict[str, Tensor]:
    """`remove_parametrizations` would edit a class that the original layer shares."""
    tensors = {name: getattr(layer, name).clone() for name in layer.parametrizations}
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer.parametrizations
    return tensors
