"""The k-support norm of a vector of magnitudes, and the projection onto its ball.

Entries, filters and singular values all come down to this. The norm is that of Argyriou, Foygel
and Srebro (2012): its unit ball is the convex hull of the unit vectors with k non-zero entries.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wolfling.sets.roots import find_root


def norm(magnitudes: Tensor, k: int) -> Tensor:
    return torch.tensor(_sorted_norm(_ascending(magnitudes), k), dtype=torch.float64, device="cpu")


def project(magnitudes: Tensor, k: int, radius: float) -> Tensor:
    """Return `clamp(z − drop, 0, keep·z)`, with the `drop` and `keep` of the nearest point.

    Each entry holds a share `clamp((z − drop)/(knee − drop), 0, 1)` of one of k slots, where
    `knee = drop/(1 − keep)`. The shares sum to k, which ties `drop` to `keep`, and the norm grows
    with `keep`. Running sums make each trial cost two binary searches.
    """
    z = _ascending(magnitudes)
    z = z[np.searchsorted(z, 0, side="right") :]
    outer = _sorted_norm(z, k)
    if outer <= radius or len(z) <= k:
        return magnitudes * (radius / max(outer, radius))
    sums, squares = (np.concatenate(([0.0], terms.cumsum())) for terms in (z, z * z))

    def spare_slots(drop: float, keep: float) -> float:
        knee = drop / (1 - keep)
        first, last = np.searchsorted(z, (drop, knee), side="right")
        partly = (sums[last] - sums[first] - (last - first) * drop) / (knee * keep)
        return k - (len(z) - last) - partly

    def drop_for(keep: float) -> float:
        return find_root(lambda drop: spare_slots(drop, keep), (1 - keep) * z[0], z[-1])

    def excess(keep: float) -> float:
        if keep in (0, 1):
            return keep * outer - radius
        knee = drop_for(keep) / (1 - keep)
        last = np.searchsorted(z, knee, side="right")
        square = squares[-1] - squares[last] + (k - (len(z) - last)) * knee**2
        return keep * math.sqrt(square) - radius

    keep = min(find_root(excess, 0, 1), 1 - 1e-15)
    drop = drop_for(keep)
    reached = _sorted_norm(np.clip(z - drop, 0, keep * z), k)
    nearest = (magnitudes - drop).clamp(min=0).minimum(keep * magnitudes)
    return nearest * (radius / max(reached, radius))


def _ascending(magnitudes: Tensor) -> NDArray[np.float64]:
    return np.sort(magnitudes.detach().cpu().double().numpy(), axis=None)


def _sorted_norm(z: NDArray[np.float64], k: int) -> float:
    """The largest few entries count as in the L2 norm, and the rest share the remaining slots."""
    if len(z) <= k:
        return math.sqrt(z @ z)
    top, tails, slots = z[: -k - 1 : -1], z.cumsum()[: -k - 1 : -1], np.arange(k, 0, -1)
    head = int(np.argmax(tails / slots >= top))
    return math.sqrt(top[:head] @ top[:head] + tails[head] ** 2 / slots[head])
