"""Put a weight's two factors in its place in a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class Factors(NamedTuple):
    """For a weight of shape (out, *rest): tensors of (out, rank, 1, ...) and (rank, *rest)."""

    left: nn.Parameter
    right: nn.Parameter


class Expand(nn.Module):
    """Multiply rows of the left factor by the right one."""

    def __init__(self, right: nn.Parameter) -> None:
        super().__init__()
        self.weight = right

    def forward(self, rows: Tensor) -> Tensor:
        return _product(rows, self.weight)


class ThinLayers(nn.Sequential):
    """Two thin layers in place of one.

    It answers for the old layer's `weight` and `bias`, which some parents read directly
    (`nn.TransformerEncoderLayer` does at inference).
    """

    @property
    def weight(self) -> Tensor:
        first, second = (layer.get_parameter("weight") for layer in self)
        return _product(first, second) if isinstance(self[1], Expand) else _product(second, first)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self[1], "bias", None)


def install(model: nn.Module, factors: Mapping[nn.Parameter, Factors]) -> nn.Module:
    """Replace each weight wherever the model holds it. The result may be a new root."""
    replacements: dict[nn.Module, nn.Module] = {}
    for layer in list(model.modules()):
        for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in factors:
                continue
            if thin := _thin_layers(layer, *factors[weight]):
                replacements[layer] = thin
            else:
                setattr(layer, name, factors[weight].left)
                expand = Expand(factors[weight].right)
                parametrize.register_parametrization(layer, name, expand, unsafe=True)
                layer.get_submodule("parametrizations").train(layer.training)
    for path, layer in list(model.named_modules(remove_duplicate=False)):
        if path and layer in replacements:
            parent, _, name = path.rpartition(".")
            model.get_submodule(parent).register_module(name, replacements[layer])
    return replacements.get(model, model)


def _thin_layers(layer: Any, left: nn.Parameter, right: nn.Parameter) -> ThinLayers | None:
    """Split a layer in two, unless a subclass, a hook or an option would make that differ."""
    kind, rank = type(layer), len(right)
    if layer._forward_hooks or layer._forward_pre_hooks:
        return None
    if kind is nn.Embedding and layer.max_norm is None:
        options = {name: getattr(layer, name) for name in ("padding_idx", "scale_grad_by_freq")}
        first = nn.Embedding(len(left), rank, **options, sparse=layer.sparse, device="meta")
        first.weight = left
        thin = ThinLayers(first, Expand(right))
    elif kind is nn.Linear or (kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and layer.groups == 1):
        window = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
        options = {} if kind is nn.Linear else {name: getattr(layer, name) for name in window}
        first = kind(right.shape[1], rank, **options, bias=False, device="meta")
        second = kind(rank, len(left), *[1] * bool(options), device="meta")
        first.weight, second.weight, second.bias = right, left, layer.bias
        thin = ThinLayers(first, second)
    else:
        return None
    for name, value in vars(layer).items():  # Such as in_features, which callers may read.
        if not name.startswith("_"):
            setattr(thin, name, value)
    return thin.train(layer.training)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.tensordot(left.flatten(1 - right.ndim), right, dims=1)
