"""Lets a checkpoint's own grouping win over the one that Muon has made of a model.

The two can differ, as an example changes which layers count as heads. So each saved group lists
its parameters' positions in the model. Checkpoints without that list come from release 0.2.0,
whose grouping is restated here.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from torch.optim.optimizer import StateDict

from wolfling.model.layers import Kind, kind_of
from wolfling.optim.options import Group

POSITIONS = "param_positions"

Grouping = list[list[Tensor]]


@dataclass(frozen=True)
class ModelOrder:
    """A model's parameters, and the groupings that release 0.2.0 can have made of them."""

    params: list[Tensor]
    earlier: list[Grouping]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls(list(model.parameters()), list(_groupings_of_0_2_0(model)))

    def record(self, saved_groups: list[Group], live_groups: list[Group]) -> None:
        """Add the positions to a checkpoint's groups. One outside the model is -1."""
        positions = {param: position for position, param in enumerate(self.params)}
        for saved, live in zip(saved_groups, live_groups, strict=False):
            saved[POSITIONS] = [positions.get(param, -1) for param in live["params"]]

    def regrouped(self, checkpoint: StateDict, live_groups: list[Group]) -> Grouping | None:
        """Return the live parameters as the checkpoint groups them, if that is another way."""
        live = [group["params"] for group in live_groups]
        own = set().union(*live)
        in_model = set(self.params)
        strays = [param for params in live for param in params if param not in in_model]
        # A malformed checkpoint is left to the loader, which says what is wrong with it.
        with suppress(AttributeError, LookupError, StopIteration, TypeError):
            for grouping in self._candidates(checkpoint["param_groups"], strays):
                if set().union(*grouping) == own and _fits(grouping, checkpoint):
                    return None if _ids(grouping) == _ids(live) else grouping
        return None

    def _candidates(self, saved_groups: list[Group], strays: list[Tensor]) -> list[Grouping]:
        if not all(POSITIONS in group for group in saved_groups):
            return [[*grouping, strays] if strays else grouping for grouping in self.earlier]
        rest = iter(strays)
        return [
            [
                [next(rest) if position < 0 else self.params[position] for position in positions]
                for positions in (group[POSITIONS] for group in saved_groups)
            ]
        ]


def _fits(grouping: Grouping, checkpoint: StateDict) -> bool:
    """Whether the groups have the checkpoint's sizes, and the tensors its moments' sizes."""
    saved_keys = [group["params"] for group in checkpoint["param_groups"]]
    if list(map(len, grouping)) != list(map(len, saved_keys)):
        return False
    for params, keys in zip(grouping, saved_keys, strict=True):
        for param, key in zip(params, keys, strict=True):
            state: Mapping[str, Any] = checkpoint["state"].get(key, {})
            moment = state.get("momentum_buffer", state.get("exp_avg"))
            if moment is not None and not param.is_complex() and moment.numel() != param.numel():
                return False
    return True


def _ids(grouping: Grouping) -> list[list[int]]:
    return [list(map(id, params)) for params in grouping]


def _groupings_of_0_2_0(model: nn.Module) -> Iterator[Grouping]:
    """Its head was the last layer. Its large dense layers had a group of their own, or had not."""
    layers = list(model.modules())
    weights = {layer: _weights_by_name(layer) for layer in layers}
    norms = ("LayerNorm", "LayerNorm2d", "RMSNorm")
    holders = [m for m in layers if weights[m] and not type(m).__name__.endswith(norms)]
    spared: list[nn.Module] = [m for m in layers if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    if len(holders) > 1 and _was_a_head(holders[-1]):
        spared.append(holders[-1])
    hidden = {w for layer in holders for w in weights[layer] if 1 < len(w) < w.numel()}
    hidden -= {param for layer in spared for param in layer.parameters()}
    dense = {p for layer in layers if isinstance(layer, nn.Linear) for p in layer.parameters()}
    large = {weight for weight in hidden & dense if min(weight.shape) > 64}
    params: list[Tensor] = list(model.parameters())
    for parts in ((hidden - large, large), (hidden,)):
        grouping = [[p for p in params if p in part] for part in (*parts, set(params) - hidden)]
        yield [group for group in grouping if group]


def _weights_by_name(layer: nn.Module) -> list[Tensor]:
    named = list(layer.named_parameters(recurse=False))
    if nn.utils.parametrize.is_parametrized(layer):
        named += layer.get_submodule("parametrizations").named_parameters()
    return [param for name, param in named if "weight" in name and param.ndim > 1]


def _was_a_head(layer: nn.Module) -> bool:
    is_convolution = kind_of(layer) in (Kind.CONVOLUTION, Kind.TRANSPOSED_CONVOLUTION)
    return is_convolution or isinstance(layer, nn.Linear)
