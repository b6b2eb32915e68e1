"""Low-rank factorization: which rank each weight gets, and its two factors."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.compress.coverage import check_finite, covered
from wolfling.compress.layers import Factors, ThinLayers, substitute, thin_layers
from wolfling.compress.splittable import splittable
from wolfling.compress.statistics import settle_statistics
from wolfling.linalg import singular_vectors, squared_singular_values
from wolfling.model.comparing import difference, outputs_of, tolerance_for
from wolfling.model.copies import working_copy
from wolfling.model.examples import Example, peek
from wolfling.model.pretrained import refuse_save_pretrained
from wolfling.model.selection import MIN_SIZE, Excluded
from wolfling.model.state import keeping_state
from wolfling.ranges import FRACTION


def factorize(
    model: nn.Module,
    *,
    rank: int | None = None,
    budget: float | None = None,
    data: Iterable[Any] | None = None,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> nn.Module:
    """Return a copy of the model with its weights replaced by their truncated SVDs.

    A dense, convolutional or embedding layer becomes two thin layers, if they are smaller than it.
    A kernel is a matrix of shape (out, rest). Ties and hooks are kept. These layers are not split:
    recurrent layers, `nn.MultiheadAttention`, grouped and transposed convolutions, subclasses with
    code of their own, and layers whose weight or class other code looks at.

    Args:
        model: Any module. It is left as it is.
        rank: The rank of every weight. Give this or `budget`.
        budget: The share of all the model's parameters that may remain, such as 0.1. Each goes
            where it keeps the largest share of a weight's squared norm.
        data: Batches of training data, on which BatchNorm's statistics are corrected. The first
            also shows which weights other code computes with. Without it, no layer is split whose
            weight a `forward` around it may name.
        min_size: Matrices with no more entries than this are left as they are.
        exclude: What is left too: names, glob patterns, layer classes, layers or parameters.

    Raises:
        ValueError: The input of a BatchNorm layer changes, and there is no `data`. Or the model
            treats two thin layers otherwise than one, on the first batch.

    Examples:
        >>> thin = wf.factorize(nn.Linear(200, 100), rank=8)
        >>> [tuple(layer.weight.shape) for layer in thin]
        [(8, 200), (100, 8)]
    """
    if (rank is None) == (budget is None):
        raise ValueError("Give either rank or budget, as in rank=16 or budget=0.1.")
    if rank is not None and not (isinstance(rank, int) and rank >= 1):
        raise ValueError(f"rank must be an integer of at least 1, not {rank!r}.")
    example, data = (None, None) if data is None else peek(data)
    check_finite(weights := factorizable(model, min_size, exclude, example))
    room = 0 if budget is None else room_for_factors(model, weights, budget)
    ranks = dict.fromkeys(weights, rank) if rank else _share_out(weights, room)
    gaining = {
        name: weight
        for name, weight in weights.items()
        if ranks[name] * cost_per_rank(weight) < weight.numel()
    }
    thin = working_copy(model)
    factors: dict[Tensor, Factors] = {
        thin.get_parameter(name): _truncate(weight, ranks[name]) for name, weight in gaining.items()
    }
    _split(thin, thin_layers(thin, factors), example)
    settle_statistics(model, thin, set(gaining.values()), data)
    return thin


def factorizable(
    model: nn.Module, min_size: int, exclude: Excluded, example: Example | None = None
) -> dict[str, nn.Parameter]:
    """Return the covered weights whose layers can be split."""
    weights = covered(model, min_size=min_size, exclude=exclude)
    candidates = splittable(model, example)
    if candidates.isdisjoint(weights.values()):
        raise ValueError(
            f"Nothing to factorize: {next(iter(weights))} and the other covered weights are not "
            "those of plain dense, convolutional or embedding layers, or other code may use them. "
            "Give factorize data= to find out which it does use, or use prune."
        )
    return {name: weight for name, weight in weights.items() if weight in candidates}


def _split(
    model: nn.Module, substitutes: Mapping[nn.Module, ThinLayers], example: Example | None
) -> None:
    """Put the thin layers in, and check on the example that only their arithmetic matters."""
    expected = [] if example is None else _outputs_in_disguise(model, substitutes, example)
    substitute(model, substitutes)
    found = [] if example is None else outputs_of(model, example)
    if fault := difference(expected, found, tolerance_for(model)):
        raise ValueError(
            f"The model {fault} when two thin layers stand in for one, so its code depends on a "
            "layer's class or attributes. Exclude that layer."
        )
    refuse_save_pretrained(
        model,
        substitutes,
        "Its config does not describe the thin layers. Save it with torch.save, or export it.",
    )


def _outputs_in_disguise(
    model: nn.Module, substitutes: Mapping[Any, ThinLayers], example: Example
) -> list[Tensor]:
    """Return the outputs if the old layers stay, and compute what their substitutes would."""
    with keeping_state(model):
        for layer, thin in substitutes.items():
            layer.weight.detach().copy_(thin.weight.detach())
            layer.forward = lambda *args, thin=thin, **kwargs: thin(*args, *kwargs.values())
        return outputs_of(model, example)


def cost_per_rank(weight: Tensor) -> int:
    """Return how many parameters the two factors of a weight need for each unit of rank."""
    return len(weight) + weight.numel() // len(weight)


def room_for_factors(model: nn.Module, weights: Mapping[str, Tensor], budget: float) -> int:
    """Return how many parameters a budget leaves for these weights, once the rest is paid for."""
    budget = FRACTION.check("budget", budget)
    total = sum(parameter.numel() for parameter in model.parameters())
    rest = total - sum(weight.numel() for weight in weights.values())
    least = rest + sum(min(cost_per_rank(weight), weight.numel()) for weight in weights.values())
    if budget * total < least:
        raise ValueError(
            f"budget={budget:g} is too small: at rank 1 the model still has {least:,} of its "
            f"{total:,} parameters ({least / total:.2%}), of which {rest:,} are in tensors that "
            "are small, excluded or in layers that cannot be split."
        )
    return int(budget * total) - rest


def _share_out(weights: Mapping[str, Tensor], room: int) -> dict[str, int]:
    """Buy singular values in order of their share of the squared norm per parameter."""
    gains, costs, owners = [], [], []
    for index, weight in enumerate(weights.values()):
        energies = squared_singular_values(_matrix(weight))
        gain = (energies / energies.sum() / cost_per_rank(weight)).nan_to_num()
        gain[0] = torch.inf  # Every weight gets rank 1.
        # Past the rank at which factors stop being smaller, the dense weight is paid for.
        sizes = (torch.arange(len(gain) + 1) * cost_per_rank(weight)).clamp(max=weight.numel())
        gains.append(gain)
        costs.append(sizes.diff())
        owners.append(torch.full_like(gain, index, dtype=torch.long))
    order = torch.cat(gains).argsort(descending=True, stable=True)
    bought = order[torch.cat(costs)[order].cumsum(0) <= room]
    return dict(zip(weights, torch.cat(owners)[bought].bincount().tolist(), strict=True))


def _truncate(weight: Tensor, rank: int) -> Factors:
    """Project a weight on its top singular vectors."""
    matrix = _matrix(weight)
    basis = singular_vectors(matrix)[:, :rank]
    wide = len(basis) == len(matrix)
    left, right = (basis, basis.T @ matrix) if wide else (matrix @ basis, basis.T)

    def parameter(factor: Tensor, *shape: int) -> nn.Parameter:
        return nn.Parameter(factor.to(weight).contiguous().view(shape), weight.requires_grad)

    return Factors(
        parameter(left, len(weight), rank, *[1] * (weight.ndim - 2)),
        parameter(right, rank, *weight.shape[1:]),
    )


def _matrix(weight: Tensor) -> Tensor:
    return weight.detach().flatten(1).cpu().double()
