"""Weights that torch computes on each call, from tensors that are stored under other names."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize


class Computation(Enum):
    """How a weight is computed. The value is the function that makes it a plain weight again."""

    WEIGHT_NORM = "torch.nn.utils.remove_weight_norm"
    SPECTRAL_NORM = "torch.nn.utils.remove_spectral_norm"
    MASK = "torch.nn.utils.prune.remove"
    PARAMETRIZATION = "torch.nn.utils.parametrize.remove_parametrizations"


class Source(NamedTuple):
    """A parameter of a layer, with the name under which the layer's code reads what it holds.

    Attributes:
        computation: How the layer's tensor is computed from this one, or None if it is this one.
        is_length: Whether it is the `g` of a weight norm, `g·v/‖v‖`.
    """

    tensor: nn.Parameter
    name: str
    computation: Computation | None = None
    is_length: bool = False


def sources(layer: nn.Module) -> Iterator[Source]:
    """Yield a layer's own parameters, and those that its parametrizations keep for it."""
    own = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    for key, tensor in own.items():
        name, _, suffix = key.rpartition("_")
        is_hooked = isinstance(vars(layer).get(name), Tensor)  # The hook's last result.
        if is_hooked and suffix in ("v", "g"):
            yield Source(tensor, name, Computation.WEIGHT_NORM, is_length=suffix == "g")
        elif is_hooked and suffix == "orig":
            is_masked = hasattr(layer, f"{name}_mask")
            yield Source(tensor, name, Computation.MASK if is_masked else Computation.SPECTRAL_NORM)
        else:
            yield Source(tensor, key)
    if parametrize.is_parametrized(layer):
        for name, chain in layer.get_submodule("parametrizations").named_children():
            is_normed = any(type(step).__name__ == "_WeightNorm" for step in chain.children())
            for key, tensor in chain.named_parameters(recurse=False):
                is_length = is_normed and key == "original0"
                yield Source(tensor, name, Computation.PARAMETRIZATION, is_length)


def computed_from(model: nn.Module) -> dict[Tensor, Computation]:
    """Return the parameters that are only used to compute another tensor, and how."""
    found: dict[Tensor, Computation] = {}
    for layer in model.modules():
        if isinstance(layer, parametrize.ParametrizationList):
            found.update(dict.fromkeys(layer.parameters(), Computation.PARAMETRIZATION))
        found.update({s.tensor: s.computation for s in sources(layer) if s.computation})
    return found


def under_weight_norm(named: Mapping[str, Tensor]) -> set[Tensor]:
    """Return the directions `v` of weights `g·v/‖v‖`, where a row of zeros would give NaN.

    Names suffice for this, so it also serves an optimizer that was not given the model.
    """
    return {
        tensor
        for name, tensor in named.items()
        for direction, length in (("_v", "_g"), (".original1", ".original0"))
        if name.endswith(direction) and name.removesuffix(direction) + length in named
    }
