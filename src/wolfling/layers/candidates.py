"""The changes that `to_sparse` may make to a model, each of which is taken or left by itself."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from wolfling.layers import attention, forms
from wolfling.layers.convolution import ChannelsLastMaxPool
from wolfling.layers.linear import SparseEmbedding
from wolfling.model.layers import stock_class
from wolfling.model.observing import Usage

Candidate = tuple[str, ...]
"""The name of one layer, or the names of several that share a weight."""

WORTH_TRYING = 0.4
"""With a smaller share of zeros, the nonzeros and their indices outweigh the dense weight."""

_LARGE_TABLE = 2**20  # A smaller one saves too little memory to pay for slower look-ups.


def may_change(layer: nn.Module) -> bool:
    return bool(forms.sparse_class(layer)) or attention.is_attention(layer) or _is_pool(layer)


def are_tables(model: nn.Module, names: Candidate) -> bool:
    return all(forms.sparse_class(model.get_submodule(name)) is SparseEmbedding for name in names)


def pools(model: nn.Module, usage: Mapping[nn.Module, Usage]) -> list[Candidate]:
    layers = model.named_modules()
    return [(name,) for name, layer in layers if _is_pool(layer) and usage[layer].count]


def pruned_layers(
    model: nn.Module, usage: Mapping[nn.Module, Usage], level: float
) -> Iterator[Candidate]:
    """Yield the layers with that share of zeros which were called, and read by no other code."""
    names = {layer: name for name, layer in model.named_modules()}
    holders = forms.holders_by_weight(model)
    for weight, layers in _convertible(holders):
        if not _has_zeros(weight, level):
            continue
        candidate = tuple(names[layer] for layer in layers)
        is_large = weight.numel() >= _LARGE_TABLE
        if are_tables(model, candidate) and not (is_large and _has_zeros(weight, WORTH_TRYING)):
            continue
        is_lent = any(weight in usage[layer].lent for layer in layers)
        if not is_lent and any(usage[layer].count for layer in layers):
            yield candidate

    for layer, name in names.items():
        if attention.is_attention(layer) and usage[layer].count and not usage[layer].lent:
            weights = [
                *attention.projection_weights(layer),
                forms.weight_of(layer.get_submodule("out_proj")),
            ]
            is_tied = any(len(holders[tensor]) > 1 for tensor in layer.parameters())
            if not is_tied and any(_has_zeros(weight, level) for weight in weights):
                yield (name,)


def _convertible(
    holders: Mapping[Tensor, list[nn.Module]],
) -> Iterator[tuple[Tensor, list[nn.Module]]]:
    """Yield each weight with its holders. A tie that cannot be kept is cut only if it is frozen."""
    for weight, layers in holders.items():
        if forms.can_share(layers, weight):
            yield weight, layers
        elif not weight.requires_grad:
            yield from ((weight, [one]) for one in layers if forms.can_share([one], weight))


def apply(model: nn.Module, candidates: list[Candidate], level: float) -> None:
    """Make these changes to a copy of the model in which they were found."""
    holders = forms.holders_by_weight(model)
    for names in candidates:
        layers: list[Any] = [model.get_submodule(name) for name in names]
        if _is_pool(layers[0]):
            layers[0].__class__ = ChannelsLastMaxPool
        elif attention.is_attention(layers[0]):
            attention.split(layers[0])
            for projection in layers[0].children():
                if forms.sparse_class(projection) and _has_zeros(projection.weight, level):
                    forms.make_sparse([projection])
        else:
            if len(holders[layers[0].weight]) > len(layers):
                forms.untie(layers)
            forms.make_sparse(layers)


def _has_zeros(weight: Tensor, level: float) -> bool:
    """A weight that is all zeros is not yet trained. As a sparse one, it never could be."""
    nonzeros = int(weight.count_nonzero())
    return nonzeros > 0 and (weight.numel() - nonzeros) / weight.numel() >= level


def _is_pool(layer: nn.Module) -> bool:
    return type(layer) is nn.MaxPool2d and stock_class(layer) is not None
