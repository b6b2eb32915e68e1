"""Two thin layers that do the work of one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wolfling.model.fused_paths import leave_fused_paths
from wolfling.model.layers import Kind, kind_of, output_axis, stock_class
from wolfling.model.lazy import HasLazyWeight, LazyWeight
from wolfling.model.replacing import replace


class Factors(NamedTuple):
    """For a weight of shape (out, *rest): tensors of (out, rank, 1, ...) and (rank, *rest)."""

    left: nn.Parameter
    right: nn.Parameter


class Expand(nn.Module):
    """A dense layer whose weight has the shape (in, out)."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self.weight.T, self.bias)


class ThinLayers(nn.Sequential, HasLazyWeight):
    """Two thin layers in place of one.

    It answers for the old layer's `weight` and `bias`, which some parents read directly.
    That weight is read-only.
    """

    @property
    def weight(self) -> Tensor:
        first, second = (layer.get_parameter("weight") for layer in self)
        left, right = (first, second) if isinstance(self[1], Expand) else (second, first)
        shape = len(left), *right.shape[1:]
        return LazyWeight.of(left, shape, lambda: torch.tensordot(left.flatten(1), right, dims=1))

    @property
    def bias(self) -> Tensor | None:
        return getattr(self[1], "bias", None)


def has_halves(layer: Any) -> bool:
    """Tell whether two thin layers can do a layer's work, with the options that it has."""
    is_plain = (
        stock_class(layer) not in (None, nn.EmbeddingBag)
        and kind_of(layer) in (Kind.DENSE, Kind.CONVOLUTION, Kind.EMBEDDING)
        and not [*layer.children(), *layer.buffers()]
        and {name for name, _ in layer.named_parameters()} <= {"weight", "bias"}
    )
    return is_plain and getattr(layer, "groups", 1) == 1 and not getattr(layer, "max_norm", None)


def thin_layers(model: nn.Module, factors: Mapping[Tensor, Factors]) -> dict[nn.Module, ThinLayers]:
    """Return a substitute for each layer that holds one of these weights."""
    return {
        layer: ThinLayers(*_halves(layer, *factors[weight]))
        for layer in model.modules()
        for weight in layer.parameters(recurse=False)
        if weight in factors
    }


def substitute(model: nn.Module, substitutes: Mapping[nn.Module, ThinLayers]) -> None:
    """Turn these layers of the model into their substitutes, in place."""
    for layer, thin in substitutes.items():
        replace(layer, thin)
    leave_fused_paths(model)


def _halves(layer: Any, left: nn.Parameter, right: nn.Parameter) -> list[nn.Module]:
    cls: Any = stock_class(layer)
    rank = len(right)
    if kind_of(layer) is Kind.DENSE and output_axis(layer) == 1:
        return [Expand(left), Expand(right, layer.bias)]
    if cls is nn.Embedding:
        options = {name: getattr(layer, name) for name in ("padding_idx", "scale_grad_by_freq")}
        table = nn.Embedding(len(left), rank, **options, sparse=layer.sparse, device="meta")
        table.weight = left
        return [table, Expand(right)]
    window = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
    options = {} if cls is nn.Linear else {name: getattr(layer, name) for name in window}
    first = cls(right.shape[1], rank, **options, bias=False, device="meta")
    second = cls(rank, len(left), *[1] * bool(options), device="meta")
    first.weight, second.weight, second.bias = right, left, layer.bias
    return [first, second]
