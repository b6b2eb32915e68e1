"""Opens the sparse copies that version 0.2.0 saved, in which norms are folded into layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.layers.attention import SplitAttention
from wolfling.layers.convolution import SparseConv
from wolfling.layers.linear import SparseLinear
from wolfling.model.layers import Kind, kind_of
from wolfling.model.replacing import replace


class FoldedNorm(nn.Module):
    """Stands where a BatchNorm layer was, which is now part of the layer before it."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("folded", torch.tensor(True))  # So that a saved state records it.

    def forward(self, input: Tensor) -> Tensor:
        if self.training:
            raise RuntimeError(
                "This copy was saved by version 0.2.0, which folded its norms, so it must stay in "
                "eval() mode. To train it, call to_sparse on the pruned model again."
            )
        return input


def match_folded_norms(layers: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """Fold the norms that a state has folded. `layers` go by the prefixes of their keys."""
    for path, layer in layers.items():
        if isinstance(layer, FoldedNorm) and path + "running_mean" in state:
            raise ValueError(
                f"The norm {path[:-1]!r} is folded in this copy, and not in the state. Load the "
                "state into a new copy."
            )
    folded = [layer for path, layer in layers.items() if path + "folded" in state]
    for norm in folded:
        if kind_of(norm) is Kind.NORM and not isinstance(norm, FoldedNorm):
            replace(norm, FoldedNorm())
    for path, layer in layers.items() if folded else ():
        bias = state.get(path + "bias")
        if bias is not None and getattr(layer, "bias", 0) is None and bias.any():
            is_transposed = getattr(layer, "is_transposed", False)
            layer.bias = nn.Parameter(torch.zeros(layer.weight.shape[is_transposed]), False)


class PickledLayer(nn.Module):
    """What an old pickle's sparse layer is loaded as. It turns itself into today's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        outputs, inputs = state.pop("outputs"), state.pop("channels")
        # Attention's projections were made for the copy, and replaced no layer.
        dense = state.pop("_original", None) or nn.Linear(inputs, outputs, device="meta")
        is_convolution = kind_of(dense) is Kind.CONVOLUTION
        state["is_transposed"] = not is_convolution and state.pop("transposed")
        for name in ("window", "edges", "_product", "_stamp"):
            state.pop(name, None)
        added = {"dense_class": type(dense), "weight_shape": dense.weight.shape}
        super().__setstate__(vars(dense) | state | added)
        self.register_buffer("dense_shape", torch.tensor(dense.weight.shape))
        self.__class__ = SparseConv if is_convolution else SparseLinear  # type: ignore[assignment]


class PickledAttention(nn.Module):
    """The same for attention, whose private settings stayed with the layer that it replaced."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(vars(state.pop("_original")) | state)
        self.__class__ = SplitAttention  # type: ignore[assignment]
