"""Which of a model's parameters Muon orthogonalizes."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from wolfling.model.examples import Example
from wolfling.model.heads import heads
from wolfling.model.layers import Kind, kind_of
from wolfling.model.matrices import Matrix, matrices
from wolfling.optim.model_groups import ModelGroup
from wolfling.optim.options import Group

BLOCK_ROWS = 32
"""The rows in a block of a dense layer that sees one vector for each example."""


def muon_groups(model: nn.Module, example: Example | None = None) -> list[Group]:
    """Split a model's parameters into the groups that [`Muon`][wolfling.Muon] makes of them.

    | Group | Parameters |
    |---|---|
    | No options of its own | The weights of dense, convolutional, attention and recurrent layers |
    | `block_rows=32` | Large `Linear` weights that see one vector for each example |
    | `use_muon=False`, for AdamW | Heads, embeddings, stacks of experts, norms, biases, all else |

    `Linear` layers are taken to see one vector for each example, unless the model looks as if it
    reads tokens. There the polar factor of the uncut weight would cost more than the gradient does.
    An empty group is left out.

    Args:
        model: Any module.
        example: An input, on which a run shows the heads: the layers whose outputs no other matrix
            reads. Without it, they are guessed from the layers' names, widths and order.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 16), nn.Linear(16, 2))
        >>> matrices, rest = wf.muon_groups(model)
        >>> [tuple(weight.shape) for weight in matrices["params"]]
        [(16, 8)]
        >>> optimizer = wf.Muon([matrices, rest | {"weight_decay": 0}], lr=0.02)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups needs a model, not a {type(model).__name__}")
    hidden = hidden_matrices(model, example)
    large = {tensor for tensor, matrix in hidden.items() if _is_large_dense(matrix)}
    blocked = set() if _reads_tokens(model) else large
    params = list(model.parameters())
    groups: list[Group] = [
        {"params": [p for p in params if p in hidden and p not in blocked]},
        {"params": [p for p in params if p in blocked], "block_rows": BLOCK_ROWS},
        {"params": [p for p in params if p not in hidden], "use_muon": False},
    ]
    return [ModelGroup(model, group) for group in groups if group["params"]]


def hidden_matrices(model: nn.Module, example: Example | None = None) -> dict[Tensor, Matrix]:
    """Return the matrices that map one hidden representation to the next."""
    if any(map(is_lazy, model.parameters())):
        raise ValueError("the model's lazy layers have no shapes yet: call it on a batch first")
    outputs = heads(model, example)
    return {
        tensor: matrix
        for tensor, matrix in matrices(model).items()
        if tensor not in outputs and _is_linear_map(matrix)
    }


def transposed_groups(model: nn.Module) -> dict[Tensor, int]:
    """Return the matrices that store a column for each output, with their layers' groups."""
    return {
        tensor: matrix.groups
        for tensor, matrix in matrices(model).items()
        if matrix.output_axis == 1 and matrix.kind is not Kind.EMBEDDING
    }


def _is_linear_map(matrix: Matrix) -> bool:
    """Tell one matrix of several rows and columns from a table, a stack of them or a vector."""
    if matrix.kind is Kind.EMBEDDING:
        return False
    if matrix.kind in (Kind.DENSE, Kind.OTHER) and matrix.tensor.ndim > 2:
        return False
    if matrix.kind is Kind.OTHER and "weight" not in matrix.name:  # It may be a table.
        return False
    return 1 < matrix.outputs < matrix.tensor.numel()


def _is_large_dense(matrix: Matrix) -> bool:
    return matrix.kind is Kind.DENSE and min(matrix.tensor.shape) > 2 * BLOCK_ROWS


def _reads_tokens(model: nn.Module) -> bool:
    """Whether the model is recurrent, or is built like a transformer for text or images."""
    layers = list(model.modules())
    kinds = set(map(kind_of, layers))
    if Kind.RECURRENT in kinds or any("Attention" in type(layer).__name__ for layer in layers):
        return True
    makes_tokens = not kinds.isdisjoint({Kind.EMBEDDING, Kind.CONVOLUTION})
    names = (type(layer).__name__ for layer in layers)  # Many libraries write their own norms.
    return makes_tokens and any(n.endswith(("LayerNorm", "LayerNorm2d", "RMSNorm")) for n in names)
