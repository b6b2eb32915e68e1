"""Low-rank factorization: which rank each weight gets, and its two factors."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.compress.coverage import check_finite, covered
from wolfling.compress.layers import Factors, split
from wolfling.compress.splittable import splittable
from wolfling.compress.statistics import settle_statistics
from wolfling.linalg import singular_vectors, squared_singular_values
from wolfling.model.copies import working_copy
from wolfling.model.selection import MIN_SIZE, Excluded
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
    A kernel is a matrix of shape (out, rest). Ties and hooks are kept. Layers that cannot be split
    stay whole: recurrent layers, `nn.MultiheadAttention`, grouped and transposed convolutions,
    subclasses with code of their own, and layers whose weight other code computes with.

    Args:
        model: Any module. It is left as it is.
        rank: The rank of every weight. Give this or `budget`.
        budget: The share of all the model's parameters that may remain, such as 0.1. Each goes
            where it keeps the largest share of a weight's squared norm.
        data: Batches of training data, on which BatchNorm's statistics are recomputed.
        min_size: Tensors with no more entries than this, or under two dimensions, stay whole.
        exclude: What stays whole too: names, glob patterns, layer classes, layers or parameters.

    Raises:
        ValueError: The input of a BatchNorm layer changes, and there is no `data`.

    Examples:
        >>> thin = wf.factorize(nn.Linear(200, 100), rank=8)
        >>> [tuple(layer.weight.shape) for layer in thin]
        [(8, 200), (100, 8)]
    """
    if (rank is None) == (budget is None):
        raise ValueError("Give either rank or budget, as in rank=16 or budget=0.1.")
    if rank is not None and not (isinstance(rank, int) and rank >= 1):
        raise ValueError(f"rank must be a whole number of at least 1, not {rank!r}.")
    check_finite(weights := factorizable(model, min_size, exclude))
    room = 0 if budget is None else room_for_factors(model, weights, budget)
    thin = working_copy(model)
    ranks = dict.fromkeys(weights, rank) if rank else _share_out(weights, room)
    factors: dict[Tensor, Factors] = {
        thin.get_parameter(name): _truncate(weight, ranks[name])
        for name, weight in weights.items()
        if ranks[name] * cost_per_rank(weight) < weight.numel()
    }
    split(thin, factors)
    settle_statistics(model, thin, data)
    return thin


def factorizable(model: nn.Module, min_size: int, exclude: Excluded) -> dict[str, nn.Parameter]:
    """Return the covered weights whose layers can be split."""
    weights, candidates = covered(model, min_size=min_size, exclude=exclude), splittable(model)
    if candidates.isdisjoint(weights.values()):
        raise ValueError(
            f"Nothing to factorize: {next(iter(weights))} and the other covered weights are not "
            "those of plain dense, convolutional or embedding layers. Use prune for them."
        )
    return {name: weight for name, weight in weights.items() if weight in candidates}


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
        # Past the rank at which factors stop being smaller, the whole weight is paid for.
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
