"""Which parameters are weight matrices, as opposed to gains, biases and the like.

A shape does not tell: `LayerNorm([32, 8, 8])` has a gain with three dimensions. For a layer in the
table its class does. A tensor of any other layer is judged by its name, shape and values.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from wolfling.model.computed import Computation, Source, sources
from wolfling.model.layers import Kind, kind_of, row_of

_NOT_A_MATRIX = re.compile(
    r"b|g|bias(es)?|offsets?|shifts?|gains?|scales?|gamma|beta|alpha|log|decay|temperature|mask|mean"
    r"|pos|positions?|positional|pe|cls|latents?|queries|prompts?|norm"
)
_MATRIX = re.compile(r"weights?|w[a-z]?|kernels?|filters?|matrix|proj|projection|experts?|conv")
_TABLE = re.compile(r"emb|embed|embeddings?|table|codebook")


class Matrix(NamedTuple):
    """A weight matrix, a convolution's kernel or an embedding's table.

    Attributes:
        tensor: The parameter that holds it.
        name: The layer's attribute for it, such as `"weight"`.
        output_axis: The axis that runs over the layer's outputs. For `Kind.OTHER` it is a guess.
        computation: How the layer computes its weight from `tensor`, if it does.
    """

    tensor: nn.Parameter
    layer: nn.Module
    name: str
    kind: Kind
    output_axis: int
    computation: Computation | None

    @property
    def groups(self) -> int:
        """The groups of a convolution, each of which sees its own inputs. Otherwise 1."""
        groups = getattr(self.layer, "groups", 1)
        return groups if isinstance(groups, int) and self.tensor.ndim > 2 else 1

    @property
    def outputs(self) -> int:
        """The layer's output features or channels."""
        return self.tensor.shape[1] * self.groups if self.output_axis else len(self.tensor)

    @property
    def inputs(self) -> int:
        """The layer's input features or channels."""
        return len(self.tensor) if self.output_axis else self.tensor.shape[1] * self.groups


def matrices(model: nn.Module) -> dict[Tensor, Matrix]:
    """Return a model's matrices by parameter, in the order of definition.

    A table that is tied to a head counts as the embedding.
    """
    found: dict[Tensor, Matrix] = {}
    for layer in model.modules():
        for matrix in matrices_of(layer):
            if matrix.tensor not in found or matrix.kind is Kind.EMBEDDING:
                found[matrix.tensor] = matrix
    return found


def matrices_of(layer: nn.Module) -> Iterator[Matrix]:
    """Yield a layer's own matrices, without its children's."""
    if isinstance(layer, parametrize.ParametrizationList):  # Its tensors are its parent's.
        return
    kind, row = kind_of(layer), row_of(layer)
    if kind is Kind.NORM:
        return
    for source in sources(layer):
        tensor, name = source.tensor, source.name
        if source.is_length or nn.parameter.is_lazy(tensor) or tensor.ndim < 2:
            continue
        if row and re.fullmatch(row.matrices, name):
            yield Matrix(tensor, layer, name, kind, row.output_axis, source.computation)
        elif looks_like_matrix(tensor, name):
            yield _guess(layer, source)


def looks_like_matrix(tensor: Tensor, name: str) -> bool:
    """Judge a tensor whose layer is not in the table, or not known. Its name may be dotted."""
    own_name = name.rpartition(".")[2]
    if sum(size > 1 for size in tensor.shape) < 2 or _has_word(own_name, _NOT_A_MATRIX):
        return False
    if looks_like_gain(tensor):
        return False
    if len(tensor) == 1:  # That axis is there to be broadcast over the batch.
        return False
    if _has_word(own_name, _MATRIX) or _has_word(own_name, _TABLE) or own_name.isdigit():
        return True
    # The name says nothing. Biases start at zero, and three dimensions are mostly a feature map's.
    return tensor.ndim != 3 and (tensor.is_meta or bool(tensor.detach().any()))


def looks_like_gain(tensor: Tensor) -> bool:
    """Tell whether the entries crowd around a number other than 0, as a matrix's never do."""
    if tensor.is_meta or not tensor.is_floating_point() or tensor.numel() < 2:
        return False
    values = tensor.detach().float()
    mean = values.mean()
    return bool(mean.square() > 4 * (values - mean).square().mean())


def _guess(layer: nn.Module, source: Source) -> Matrix:
    """Describe a matrix of a layer that is not in the table."""
    is_weight = source.name == "weight"
    named_for = type(layer).__name__ if is_weight else ""
    has_window = any(hasattr(layer, name) for name in ("kernel_size", "stride", "padding"))
    if _has_word(source.name, _TABLE) or named_for.endswith("Embedding"):
        kind, axis = Kind.EMBEDDING, 1
    elif source.tensor.ndim > 3 or (source.tensor.ndim == 3 and has_window):
        is_transposed = "Transpose" in named_for or getattr(layer, "transposed", False) is True
        kind, axis = (Kind.TRANSPOSED_CONVOLUTION, 1) if is_transposed else (Kind.CONVOLUTION, 0)
    else:
        kind, axis = Kind.OTHER, 0
    return Matrix(source.tensor, layer, source.name, kind, axis, source.computation)


def _has_word(name: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word) for word in re.findall("[a-z]+", name.lower()))
