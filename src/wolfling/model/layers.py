"""The one table of layers: what kind each is, and whether it still does its class's work."""

from enum import Enum
from typing import NamedTuple

from torch import nn


class Kind(Enum):
    """What a layer does with its weights."""

    DENSE = "dense"
    CONVOLUTION = "convolution"
    TRANSPOSED_CONVOLUTION = "transposed convolution"
    EMBEDDING = "embedding"
    RECURRENT = "recurrent"
    ATTENTION = "attention"
    NORM = "norm"
    OTHER = "other"


class Row(NamedTuple):
    """What is known of a class of layers.

    Attributes:
        matrices: A regular expression for the names of its weight matrices. Its other tensors are
            gains, biases and the like, whatever their shape.
        output_axis: The axis of those matrices that runs over the layer's outputs.
    """

    kind: Kind
    matrices: str
    output_axis: int = 0


_CONVOLUTION = Row(Kind.CONVOLUTION, "weight")
_TRANSPOSED = Row(Kind.TRANSPOSED_CONVOLUTION, "weight", output_axis=1)
_EMBEDDING = Row(Kind.EMBEDDING, "weight", output_axis=1)
_RECURRENT = Row(Kind.RECURRENT, r"weight_(ih|hh|hr)(_l\d+)?(_reverse)?")
_NORM = Row(Kind.NORM, matrices="")

_TABLE: dict[type | str, Row] = {
    nn.Linear: Row(Kind.DENSE, "weight"),
    # GPT-2's dense layer. It goes by name, so that transformers need not be installed.
    "transformers.pytorch_utils.Conv1D": Row(Kind.DENSE, "weight", output_axis=1),
    nn.Bilinear: Row(Kind.OTHER, "weight"),
    nn.Conv1d: _CONVOLUTION,
    nn.Conv2d: _CONVOLUTION,
    nn.Conv3d: _CONVOLUTION,
    nn.ConvTranspose1d: _TRANSPOSED,
    nn.ConvTranspose2d: _TRANSPOSED,
    nn.ConvTranspose3d: _TRANSPOSED,
    nn.Embedding: _EMBEDDING,
    nn.EmbeddingBag: _EMBEDDING,
    nn.RNNBase: _RECURRENT,
    nn.RNNCellBase: _RECURRENT,
    nn.MultiheadAttention: Row(Kind.ATTENTION, "(in|q|k|v)_proj_weight"),
    nn.LayerNorm: _NORM,
    nn.RMSNorm: _NORM,
    nn.GroupNorm: _NORM,
}

_ATTENTION_PARTS = {"query", "q", "q_proj", "wq", "to_q", "qkv", "to_qkv", "attn", "attention"}

_HARMLESS_METHODS = {"__init__", "reset_parameters", "extra_repr", "__repr__"}
"""What a subclass may define and still compute the same."""


def row_of(layer: nn.Module) -> Row | None:
    """Return the table's row for a layer's class, or for its nearest parent that has one."""
    for cls in type(layer).__mro__:
        if row := _row_of_class(cls):
            return row
    return None


def kind_of(layer: nn.Module) -> Kind:
    """Return a layer's kind. A subclass has its parent's, and a norm is also known by its name."""
    if row := row_of(layer):
        return row.kind
    name = type(layer).__name__.removesuffix("Gated")
    return Kind.NORM if name.endswith(("Norm", "Norm1d", "Norm2d", "Norm3d")) else Kind.OTHER


def attends(model: nn.Module) -> bool:
    """Tell whether a model seems to hold attention, by its classes' or its layers' names."""
    return any(
        "Attention" in type(layer).__name__ or name.rpartition(".")[2] in _ATTENTION_PARTS
        for name, layer in model.named_modules()
    )


def output_axis(layer: nn.Module) -> int:
    """Return the axis of a layer's weight that runs over its outputs."""
    row = row_of(layer)
    return row.output_axis if row else 0


def stock_class(layer: nn.Module) -> type[nn.Module] | None:
    """Return the library's class whose code a layer runs, or None if it has code of its own.

    Only such a layer can be replaced by another that does the same work. It may be of a subclass
    that changes no more than how it is built or printed.
    """
    if "forward" in vars(layer):
        return None
    for cls in type(layer).__mro__:
        is_torchs = cls.__module__.startswith("torch.nn.modules.") and "forward" in vars(cls)
        if is_torchs or _row_of_class(cls):
            return None if cls is nn.Module else cls
        if _defines_behaviour(cls):
            return None
    return None


def _row_of_class(cls: type) -> Row | None:
    return _TABLE.get(cls) or _TABLE.get(f"{cls.__module__}.{cls.__name__}")


def _defines_behaviour(cls: type) -> bool:
    """Tell whether a class has methods or properties of its own, beside the harmless ones."""
    return any(
        callable(value) or isinstance(value, property | staticmethod | classmethod)
        for name, value in vars(cls).items()
        if name not in _HARMLESS_METHODS
    )
