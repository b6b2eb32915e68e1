"""Parameter groups that train a model to survive a given compression.

The constants come from experiments on the validation data of Fashion-MNIST and CIFAR-10.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from wolfling.compress.coverage import MIN_SIZE, Excluded, Unit, covered
from wolfling.compress.factorization import cost_per_rank, room_for_factors
from wolfling.ranges import BELOW_ONE, NON_NEGATIVE
from wolfling.sets import ConvexSet, GroupKSupport, KSupport, SpectralKSupport

Groups = list[dict[str, Any]]

# Trained weights are a blend of vertices, so a vertex may take only part of what is to remain.
_VERTEX_SHARE = {"weight": 0.2, "filter": 0.3}


def sparse_groups(
    model: nn.Module,
    sparsity: float,
    *,
    by: Unit = "weight",
    lr: float = 4e-2,
    scale: float = 3,
    ramp: int = 100,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> Groups:
    """Return parameter groups that prepare a model for `prune(model, sparsity)`.

    Each covered weight gets a `KSupport` ball whose k grows as the square root of its size, so
    that small layers stay denser; by filter, a `GroupKSupport` ball. The other parameters are
    free, and take the optimizer's own `lr`.

    Args:
        model: The model to be trained.
        sparsity: The most that will be pruned.
        lr: The rate of the constrained weights. The default is for Adam, from scratch.
        scale: Each ball's radius over its weight's L2 norm. The default is for a fresh model.
        ramp: The steps over which each ball tightens from the weight's own norm.
        by, min_size, exclude: As they will be given to `prune`.

    Example:
        >>> import wolfling as wf
        >>> model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        >>> optimizer = wf.Adam(wf.sparse_groups(model, 0.95), lr=5e-3)
    """
    weights = covered(model, by, min_size, exclude).values()
    share = _VERTEX_SHARE[by] * (1 - BELOW_ONE.check("sparsity", sparsity))
    options: dict[str, Any] = {"scale": scale, "ramp": ramp, "min_size": min_size}
    balls: dict[nn.Parameter, ConvexSet]
    if by == "filter":
        balls = dict.fromkeys(weights, GroupKSupport(share, **options))
    else:
        sizes = [weight.numel() for weight in weights]
        factor = share * sum(sizes) / sum(map(math.sqrt, sizes))
        balls = {
            weight: KSupport(min(1, factor / math.sqrt(size)), **options)
            for weight, size in zip(weights, sizes, strict=True)
        }
    return _groups(model, balls, lr)


def low_rank_groups(
    model: nn.Module,
    budget: float,
    *,
    lr: float = 1e-2,
    scale: float = 1,
    ramp: int = 100,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> Groups:
    """Return parameter groups that prepare a model for `factorize(model, budget=budget)`.

    Each covered weight gets a `SpectralKSupport` ball of the one rank that the budget affords
    them all. Weights too narrow to gain from that rank are free, like the other parameters.

    Args:
        model: The model to be trained.
        budget: The least share of the model's parameters that will remain.
        lr, scale, ramp: As in `sparse_groups`.
        min_size, exclude: As they will be given to `factorize`.
    """
    weights = covered(model, min_size=min_size, exclude=exclude)
    room = room_for_factors(model, weights, budget)
    wide = sorted(weights.values(), key=lambda weight: weight.numel() / cost_per_rank(weight))
    rank = max(1, room // sum(map(cost_per_rank, wide)))
    while len(wide) > 1 and rank * cost_per_rank(wide[0]) >= wide[0].numel():
        room -= wide.pop(0).numel()
        rank = max(1, room // sum(map(cost_per_rank, wide)))
    balls = {
        weight: SpectralKSupport(
            rank / min(weight.flatten(1).shape), scale=scale, ramp=ramp, min_size=min_size
        )
        for weight in wide
    }
    return _groups(model, balls, lr)


def _groups(model: nn.Module, balls: Mapping[nn.Parameter, ConvexSet], lr: float) -> Groups:
    """Gather the parameters that share a ball, and then the free ones."""
    lr = NON_NEGATIVE.check("lr", lr)
    members: dict[ConvexSet, list[nn.Parameter]] = {}
    for weight, ball in balls.items():
        members.setdefault(ball, []).append(weight)
    groups: Groups = [{"params": ps, "constraint": ball, "lr": lr} for ball, ps in members.items()]
    free = [parameter for parameter in model.parameters() if parameter not in balls]
    return [*groups, {"params": free}] if free else groups
