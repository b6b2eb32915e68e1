"""Two thin layers in the place of one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_KINDS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)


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


class ThinLayers(nn.Sequential):
    """Two thin layers in place of one.

    It answers for the old layer's `weight` and `bias`, which some parents read directly.
    """

    @property
    def weight(self) -> Tensor:
        first, second = (layer.get_parameter("weight") for layer in self)
        left, right = (first, second) if isinstance(self[1], Expand) else (second, first)
        return torch.tensordot(left.flatten(1), right, dims=1)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self[1], "bias", None)


def kind_of(layer: Any) -> Any:
    """Return the class whose work a layer does, unless its own code or an option changes that."""
    if "forward" in vars(layer) or [*layer.children(), *layer.buffers()]:
        return None
    if {name for name, _ in layer.named_parameters()} - {"weight", "bias"}:
        return None
    if getattr(layer, "groups", 1) != 1 or getattr(layer, "max_norm", None) is not None:
        return None
    if type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers."):
        return Expand
    for kind in _KINDS:
        if isinstance(layer, kind):
            own = type(layer).__mro__[: type(layer).__mro__.index(kind)]
            methods = {name for base in own for name, v in vars(base).items() if callable(v)}
            return None if methods - {"__init__", "reset_parameters", "extra_repr"} else kind
    return None


def split(model: nn.Module, factors: Mapping[Tensor, Factors]) -> None:
    """Turn each layer that holds one of these weights into two thin layers, in place.

    The layer stays the same object, so it keeps its hooks, its attributes such as `in_features`,
    and its place in any plain list through which the model calls it.
    """
    layer: Any
    for layer in list(model.modules()):
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight in factors:
            halves = _halves(layer, *factors[weight])
            for name in ("weight", "bias"):
                if hasattr(layer, name):
                    delattr(layer, name)
            layer.__class__ = ThinLayers
            layer.extend(halves).train(layer.training)
    for layer in model.modules():
        # Its fused path at inference would multiply the factors out in each call.
        if isinstance(layer, nn.TransformerEncoderLayer) and any(
            isinstance(child, ThinLayers) for child in layer.children()
        ):
            layer.activation_relu_or_gelu = 0


def _halves(layer: Any, left: nn.Parameter, right: nn.Parameter) -> list[nn.Module]:
    kind, rank = kind_of(layer), len(right)
    if kind is Expand:
        return [Expand(left), Expand(right, layer.bias)]
    if kind is nn.Embedding:
        options = {name: getattr(layer, name) for name in ("padding_idx", "scale_grad_by_freq")}
        table = nn.Embedding(len(left), rank, **options, sparse=layer.sparse, device="meta")
        table.weight = left
        return [table, Expand(right)]
    window = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
    options = {} if kind is nn.Linear else {name: getattr(layer, name) for name in window}
    first = kind(right.shape[1], rank, **options, bias=False, device="meta")
    second = kind(rank, len(left), *[1] * bool(options), device="meta")
    first.weight, second.weight, second.bias = right, left, layer.bias
    return [first, second]
