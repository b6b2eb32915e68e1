"""Which of a model's weights are compressed."""

from collections.abc import Iterable
from typing import Literal, get_args

from torch import nn
from torch.nn.utils import parametrize

from wolfling.ranges import check_choice
from wolfling.sets import KSupport

MIN_SIZE = KSupport.min_size

Unit = Literal["weight", "filter"]
Excluded = Iterable[nn.Module | nn.Parameter]

_FILTER_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def covered(
    model: nn.Module, by: Unit = "weight", min_size: int = MIN_SIZE, exclude: Excluded = ()
) -> dict[str, nn.Parameter]:
    """Return the weights to compress by name, a tied weight once.

    They are those that the sets cover. By filter, only the weights of hidden dense and
    convolutional layers count.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    check_choice("by", by, get_args(Unit))
    candidates = _hidden_filters(model) if by == "filter" else set(model.parameters())
    candidates -= _spared(model, exclude)
    ball = KSupport(1, min_size=min_size)
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight in candidates and weight.is_floating_point() and ball.covers(weight)
    }
    if not weights:
        kind = "hidden dense or convolutional weight" if by == "filter" else "weight matrix"
        raise ValueError(
            f"Nothing to compress: no {kind} that is not excluded has over {min_size:,} entries. "
            "Lower min_size to cover smaller ones."
        )
    for name in weights:
        holder = model.get_submodule(name.rpartition(".")[0])
        if parametrize.is_parametrized(holder) or "parametrizations" in name.split("."):
            raise ValueError(
                f"{name} belongs to a parametrized layer. Exclude the layer, or first call "
                "torch.nn.utils.parametrize.remove_parametrizations on it."
            )
    return weights


def _spared(model: nn.Module, exclude: Excluded) -> set[nn.Parameter]:
    """Return the parameters of the excluded parts, which must be the model's own."""
    parts = {id(part) for part in (*model.modules(), *model.parameters())}
    spared: set[nn.Parameter] = set()
    for part in [exclude] if isinstance(exclude, nn.Module | nn.Parameter | str) else exclude:
        if id(part) not in parts:
            raise ValueError(
                f"exclude takes this model's own layers and parameters, but holds another "
                f"{type(part).__name__}."
            )
        spared.update(part.parameters() if isinstance(part, nn.Module) else [part])
    return spared


def _hidden_filters(model: nn.Module) -> set[nn.Parameter]:
    """Leave out the last layer and tied embeddings, where a row is a class or a token."""
    layers = [layer for layer in model.modules() if isinstance(layer, _FILTER_LAYERS)]
    tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    return {weight for layer in layers[:-1] for weight in layer.parameters()} - {
        weight for layer in (*layers[-1:], *tables) for weight in layer.parameters()
    }
