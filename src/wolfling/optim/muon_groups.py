"""Which of a model's parameters Muon orthogonalizes."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from wolfling.optim.options import Group

BLOCK_ROWS = 32
"""The rows in a block of a dense layer that sees one vector for each example."""

_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def muon_groups(model: nn.Module) -> list[Group]:
    """Split a model's parameters into the groups that [`Muon`][wolfling.Muon] makes of them.

    | Group | Parameters |
    |---|---|
    | No options of its own | The weights of dense, convolutional, attention and recurrent layers |
    | `block_rows=32` | Large `Linear` weights that see one vector for each example |
    | `use_muon=False`, for AdamW | The output layer, embeddings, norms, biases and all else |

    The output layer is taken to be the model's last layer with a weight matrix, if that is dense
    or convolutional and not the only one. `Linear` layers are taken to see one vector for each
    example, unless the model looks as if it reads tokens. There the polar factor of the whole
    weight would cost more than the gradient does. An empty group is left out.

    Args:
        model: Any module.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 16), nn.Linear(16, 2))
        >>> matrices, rest = wf.muon_groups(model)
        >>> [tuple(weight.shape) for weight in matrices["params"]]
        [(16, 8)]
        >>> optimizer = wf.Muon([matrices, rest | {"weight_decay": 0}], lr=0.02)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups needs a model, not a {type(model).__name__}")
    if any(map(is_lazy, model.parameters())):
        raise ValueError("the model's lazy layers have no shapes yet: call it on a batch first")
    modules = list(model.modules())
    hidden = _hidden_matrices(modules)
    dense = set() if _reads_tokens(modules) else _parameters(modules, nn.Linear)
    blocked = {weight for weight in hidden & dense if min(weight.shape) > 2 * BLOCK_ROWS}
    params = list(model.parameters())
    groups: list[Group] = [
        {"params": [p for p in params if p in hidden and p not in blocked]},
        {"params": [p for p in params if p in blocked], "block_rows": BLOCK_ROWS},
        {"params": [p for p in params if p not in hidden], "use_muon": False},
    ]
    return [group for group in groups if group["params"]]


def _hidden_matrices(modules: list[nn.Module]) -> set[Tensor]:
    excluded = _parameters(modules, _EMBEDDINGS)
    layers = [module for module in modules if set(_matrices(module)) and not _is_layer_norm(module)]
    if len(layers) > 1 and isinstance(layers[-1], (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)):
        excluded.update(layers[-1].parameters())
    matrices = {matrix for layer in layers for matrix in _matrices(layer)} - excluded
    return {matrix for matrix in matrices if 1 < len(matrix) < matrix.numel()}


def _matrices(module: nn.Module) -> Iterator[Tensor]:
    """A layer's own weight matrices. Tables of positions and the like go by other names."""
    named = list(module.named_parameters(recurse=False))
    if nn.utils.parametrize.is_parametrized(module):
        named += module.get_submodule("parametrizations").named_parameters()
    for name, param in named:
        if "weight" in name and param.ndim > 1:
            yield param


def _reads_tokens(modules: list[nn.Module]) -> bool:
    """Whether the model is recurrent, or is built like a transformer for text or images."""
    if any(isinstance(m, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention) for m in modules):
        return True
    makes_tokens = any(isinstance(m, (nn.Embedding, *_CONVOLUTIONS)) for m in modules)
    attends = any("Attention" in type(module).__name__ for module in modules)
    return attends or (makes_tokens and any(map(_is_layer_norm, modules)))


def _is_layer_norm(module: nn.Module) -> bool:
    """By name, since many libraries write their own."""
    return type(module).__name__.endswith(("LayerNorm", "LayerNorm2d", "RMSNorm"))


def _parameters(modules: Iterable[nn.Module], kind: type | tuple[type, ...]) -> set[Tensor]:
    return {p for module in modules if isinstance(module, kind) for p in module.parameters()}
