"""Turns layers into their sparse form and back, in place.

Only a layer's class and its weight change, so every reference to it follows. The weight stays the
same `Parameter`, so ties hold, and so does an optimizer that was made earlier.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.layers.base import SparseLayer
from wolfling.layers.convolution import SparseConv, is_channels_last, window_of
from wolfling.layers.linear import SparseEmbedding, SparseLinear
from wolfling.layers.matrix import SparseMatrix
from wolfling.model.layers import Kind, kind_of, output_axis, stock_class
from wolfling.model.tensors import set_data

_ADDED = ("dense_class", "weight_shape", "is_transposed", "channels_last", "longest_row")
_BUFFERS = ("columns", "row_starts", "dense_shape")


def sparse_class(layer: Any) -> type[SparseLayer] | None:
    """Return the class that can stand for a dense layer, if there is one."""
    stock, weight = stock_class(layer), weight_of(layer)
    if stock is None or weight is None or not weight.numel():
        return None
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return None
    if any(hasattr(layer, name) for name in ("values", *_BUFFERS, *_ADDED)):
        return None
    if kind_of(layer) is Kind.DENSE and weight.dim() == 2:
        return SparseLinear
    if stock in (nn.Conv1d, nn.Conv2d) and window_of(layer, weight.shape).is_supported:
        return SparseConv
    if stock is nn.Embedding and not (layer.max_norm or layer.scale_grad_by_freq or layer.sparse):
        return SparseEmbedding
    return None


def weight_of(layer: nn.Module) -> Any:
    """Return the parameter that holds a layer's weight, in either form, or None."""
    name = "values" if isinstance(layer, SparseLayer) else "weight"
    return dict(layer.named_parameters(recurse=False, remove_duplicate=False)).get(name)


def holders_by_weight(model: nn.Module) -> dict[Tensor, list[nn.Module]]:
    """Return all the layers that hold each parameter, under any name."""
    holders: dict[Tensor, list[nn.Module]] = defaultdict(list)
    for layer in model.modules():
        for parameter in layer.parameters(recurse=False):
            holders[parameter].append(layer)
    return holders


def can_share(layers: Sequence[Any], weight: Tensor) -> bool:
    """Tell whether these dense layers can all be sparse with one order of `weight`'s nonzeros."""
    if not all(sparse_class(layer) and layer.weight is weight for layer in layers):
        return False
    return len({(_is_transposed(layer), _groups(layer)) for layer in layers}) == 1


def untie(layers: Sequence[nn.Module]) -> None:
    """Give these layers a copy of the weight that they share with others."""
    weight = weight_of(layers[0])
    own = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    for layer in layers:
        setattr(layer, "values" if isinstance(layer, SparseLayer) else "weight", own)


def make_sparse(layers: Sequence[Any], matrix: SparseMatrix | None = None) -> None:
    """Make all the holders of one weight sparse, with its own nonzeros or with `matrix`."""
    first, weight = layers[0], layers[0].weight
    if matrix is None:
        rows = weight.T if _is_transposed(first) else weight.flatten(1)
        matrix = SparseMatrix.from_dense(rows, _groups(first))
    for layer in layers:
        new_class, is_transposed = sparse_class(layer), _is_transposed(layer)
        _rename(layer, "weight", "values")
        layer.dense_class, layer.weight_shape = type(layer), weight.shape
        layer.is_transposed, layer.channels_last = is_transposed, is_channels_last(weight)
        layer.register_buffer("dense_shape", torch.tensor(weight.shape, device=weight.device))
        layer.__class__ = new_class
    for layer in layers:
        layer.hold(matrix)


def make_dense(layers: Sequence[Any]) -> None:
    """Undo `make_sparse`."""
    values = layers[0].values
    with torch.no_grad():
        weight = layers[0].dense_weight()
    set_data(values, weight.contiguous() if layers[0].is_transposed else weight)
    for layer in layers:
        layer.__class__ = layer.dense_class
        for name in _BUFFERS:
            delattr(layer, name)
        for name in (*_ADDED, "_prepared"):
            vars(layer).pop(name, None)
        _rename(layer, "values", "weight")


def _rename(layer: nn.Module, old: str, new: str) -> None:
    """Rename a parameter and keep the order of all, by which optimizers save their state."""
    for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
        delattr(layer, name)
        layer.register_parameter(new if name == old else name, parameter)


def _is_transposed(layer: nn.Module) -> bool:
    return kind_of(layer) is Kind.DENSE and output_axis(layer) == 1


def _groups(layer: Any) -> int:
    return layer.groups if kind_of(layer) is Kind.CONVOLUTION else 1
