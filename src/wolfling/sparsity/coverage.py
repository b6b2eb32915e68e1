"""What the layers say of an optimizer's parameters: which are matrices, and which are adapters."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import permutations

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from wolfling.model import selection
from wolfling.model.computed import under_weight_norm
from wolfling.model.layers import Kind
from wolfling.model.matrices import Matrix, matrices
from wolfling.sparsity.blocks import input_axis
from wolfling.sparsity.keys import Group

_LORA_FACTOR = re.compile(r"(^|[._])lora[._]?(embedding_)?(a|b|up|down)\d*($|[._])", re.IGNORECASE)


class Coverage:
    """An optimizer's parameters, as their layers see them. One of no layer is taken for a matrix.

    Args:
        models: The modules that hold the parameters. The first gives them their names.
    """

    def __init__(self, groups: list[Group], models: Sequence[nn.Module]) -> None:
        self._models = models
        self._given_names = {
            name: param
            for number, group in enumerate(groups)
            for name, param in _named(group, number)
        }
        self._matrices: dict[Tensor, Matrix] = {}
        self._in_layers: set[Tensor] = set()
        self.named = dict(self._given_names)
        for model in reversed(models):
            self._matrices |= matrices(model)
            self._in_layers.update(model.parameters())
            self.named.update(model.named_parameters())

    def spared(self, exclude: selection.Excluded) -> set[Tensor]:
        """Return the parameters that `exclude` picks out, and those under `weight_norm`."""
        model = self._models[0] if self._models else None
        return selection.excluded(exclude, self._given_names, model) | under_weight_norm(self.named)

    def is_misshapen(self, param: Tensor) -> bool:
        """Tell whether a parameter could pass for a matrix by its shape, and is none."""
        if is_lazy(param):
            return False
        is_gain_or_bias = param in self._in_layers and param not in self._matrices
        return param.is_complex() or (is_gain_or_bias and param.ndim > 1)

    def is_table(self, param: Tensor) -> bool:
        return param in self._matrices and self._matrices[param].kind is Kind.EMBEDDING

    def input_axis(self, param: Tensor) -> int:
        return input_axis(self._matrices[param]) if param in self._matrices else 1

    def refuse_adapters(self, params: Iterable[Tensor]) -> None:
        """Refuse the factors of a low-rank adapter, whose zeros would be none of its layer's."""
        factors = {param for name, param in self.named.items() if _LORA_FACTOR.search(name)}
        for model in self._models:
            factors.update(*map(_factors_beside_frozen_matrix, model.modules()))
        for param in params:
            if param.requires_grad and param in factors:
                name = _last_name(self.named, param)
                raise ValueError(
                    f"{name} is a factor of a low-rank adapter (LoRA), so Sparsity would cripple "
                    "the adapter and leave the frozen weight dense. Merge the adapters into the "
                    "weights (in PEFT, merge_and_unload), make those trainable, and train them "
                    "with Sparsity. To prune only the other layers, exclude the adapters."
                )


def _named(group: Group, number: int) -> Iterable[tuple[str, Tensor]]:
    params = group["params"]
    names = group.get("param_names") or [f"<{number}, {index}>" for index in range(len(params))]
    return zip(names, params, strict=True)


def _last_name(named: Mapping[str, Tensor], param: Tensor) -> str:
    return {tensor: name for name, tensor in named.items()}[param]


def _factors_beside_frozen_matrix(layer: nn.Module) -> set[Tensor]:
    """Find, in a layer with one frozen matrix, two thin ones whose product has its shape."""
    if isinstance(layer, nn.Sequential):  # Its layers follow each other.
        return set()
    params = [param for param in layer.parameters() if not is_lazy(param) and param.ndim > 1]
    frozen = [param for param in params if not param.requires_grad]
    if len(frozen) != 1:
        return set()
    wanted, factors = _sides(frozen[0]), set[Tensor]()
    for first, second in permutations((param for param in params if param.requires_grad), 2):
        (rank, one_side), (same_rank, other_side) = _sides(first), _sides(second)
        if rank == same_rank < wanted[0] and [one_side, other_side] == wanted:
            factors |= {first, second}
    return factors


def _sides(matrix: Tensor) -> list[int]:
    """Return its shorter and its longer side, a kernel's taps counting as columns."""
    return sorted([len(matrix), matrix.shape[1:].numel()])
