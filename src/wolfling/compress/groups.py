"""Parameter groups that train a model to survive a given compression.

The constants come from experiments on the validation data of Fashion-MNIST and CIFAR-10.
"""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from wolfling.compress.coverage import covered
from wolfling.compress.factorization import cost_per_rank, factorizable, room_for_factors
from wolfling.model.selection import MIN_SIZE, Excluded
from wolfling.ranges import BELOW_ONE, NON_NEGATIVE
from wolfling.sets import ConvexSet, KSupport, SpectralKSupport

Groups = list[dict[str, Any]]
Balls = Mapping[Tensor, ConvexSet]

# Trained weights are a blend of vertices, so a vertex may take only part of what is to remain.
_VERTEX_SHARE = 0.2

# A ball holds its weights back, so they take this multiple of the optimizer's rate.
_SPARSE_RATE, _LOW_RANK_RATE = 8, 10


def sparse_groups(
    model: nn.Module,
    sparsity: float,
    *,
    lr: float | None = None,
    scale: float = 3,
    ramp: int = 100,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> Groups:
    """Return parameter groups that prepare a model for `prune(model, sparsity)`.

    Each covered weight gets a `KSupport` ball whose k grows as the square root of its size, so
    that small layers stay denser. The other parameters are free, and take the optimizer's own `lr`.

    Args:
        model: The model to be trained.
        sparsity: The most that will be pruned.
        lr: The rate of the constrained weights. By default it is 8 times the optimizer's.
        scale: Each ball's radius over its weight's L2 norm. The default is for a fresh model.
        ramp: The steps over which each ball tightens from the weight's own norm.
        min_size: As it will be given to `prune`.
        exclude: As it will be given to `prune`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        >>> optimizer = wf.Adam(wf.sparse_groups(model, 0.95), lr=5e-3)
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.04, 0.04, 0.005]
    """
    kept = 1 - BELOW_ONE.check("sparsity", sparsity)
    weights = covered(model, min_size=min_size, exclude=exclude).values()
    sizes = [weight.numel() for weight in weights]
    factor = _VERTEX_SHARE * kept * sum(sizes) / sum(map(math.sqrt, sizes))
    balls: Balls = {
        weight: KSupport(
            min(1, factor / math.sqrt(size)), scale=scale, ramp=ramp, min_size=min_size
        )
        for weight, size in zip(weights, sizes, strict=True)
    }
    return _groups(model, balls, lr, _SPARSE_RATE)


def low_rank_groups(
    model: nn.Module,
    budget: float,
    *,
    lr: float | None = None,
    scale: float = 1,
    ramp: int = 100,
    min_size: int = MIN_SIZE,
    exclude: Excluded = (),
) -> Groups:
    """Return parameter groups that prepare a model for `factorize(model, budget=budget)`.

    Each weight that `factorize` can split gets a `SpectralKSupport` ball of the one rank that the
    budget affords them all. Weights too narrow to gain from that rank are free, like the other
    parameters.

    Args:
        model: The model to be trained.
        budget: The least share of the model's parameters that will remain.
        lr: The rate of the constrained weights. By default it is 10 times the optimizer's.
        scale: Each ball's radius over its weight's L2 norm.
        ramp: The steps over which each ball tightens from the weight's own norm.
        min_size: As it will be given to `factorize`.
        exclude: As it will be given to `factorize`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
        >>> optimizer = wf.Adam(wf.low_rank_groups(model, budget=0.2), lr=1e-3)
        >>> optimizer.param_groups[0]["lr"]
        0.01
    """
    weights = factorizable(model, min_size, exclude)
    room = room_for_factors(model, weights, budget)
    wide = sorted(weights.values(), key=lambda weight: weight.numel() / cost_per_rank(weight))
    rank = max(1, room // sum(map(cost_per_rank, wide)))
    while len(wide) > 1 and rank * cost_per_rank(wide[0]) >= wide[0].numel():
        room -= wide.pop(0).numel()
        rank = max(1, room // sum(map(cost_per_rank, wide)))
    balls: Balls = {
        weight: SpectralKSupport(
            rank / min(weight.flatten(1).shape), scale=scale, ramp=ramp, min_size=min_size
        )
        for weight in wide
    }
    return _groups(model, balls, lr, _LOW_RANK_RATE)


def _groups(model: nn.Module, balls: Balls, lr: float | None, multiple: float) -> Groups:
    """Gather the parameters that share a ball, and then the free ones."""
    rate = {"lr_multiple": multiple} if lr is None else {"lr": NON_NEGATIVE.check("lr", lr)}
    members: dict[ConvexSet, list[Tensor]] = {}
    for weight, ball in balls.items():
        members.setdefault(ball, []).append(weight)
    groups: Groups = [{"params": ps, "constraint": ball, **rate} for ball, ps in members.items()]
    free = [parameter for parameter in model.parameters() if parameter not in balls]
    return [*groups, {"params": free}] if free else groups
