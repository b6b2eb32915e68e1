"""What a user can ask of an optimizer: how large its state is, and whether its radii bind."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from wolfling import ops
from wolfling.engine import shards, storage
from wolfling.engine.formats import working_dtype
from wolfling.optim.base import Optimizer
from wolfling.optim.options import make_plain
from wolfling.sets import Ball, Box, ConvexSet
from wolfling.sets.registry import from_text


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Return the bytes of all the tensors in the state of any PyTorch optimizer."""

    def size(value: object) -> int:
        if not isinstance(value, Tensor):
            return 0
        if hasattr(value, "__tensor_flatten__"):  # A wrapper, such as a shard, around its data.
            return sum(size(getattr(value, name)) for name in value.__tensor_flatten__()[0])
        return value.nbytes

    return sum(map(size, tree_leaves(list(optimizer.state.values()))))


@dataclass(frozen=True)
class Diagnosis:
    """How one tensor stands in its set.

    Attributes:
        name: The parameter's name, if the optimizer was given `named_parameters()`.
        radius: The radius now in force. For a box, half its width.
        fill: The tensor's norm over the radius. Near 1, the radius binds.
        owed: The length of the move still owed over the radius, by the largest entry on a box
            and by the L2 norm elsewhere. It stays near 0 while the radius does not bind.
        gap: The Frank-Wolfe gap of the current gradient, or None if there is none. On a convex
            problem, the loss is within the sum of the gaps of its least value in the set.
    """

    name: str
    radius: float
    fill: float
    owed: float
    gap: float | None


@torch.no_grad()
def diagnose(optimizer: Optimizer) -> list[Diagnosis]:
    """Describe each tensor that has been stepped inside a set. Call it before `zero_grad`."""
    found = []
    for group in optimizer.param_groups:
        make_plain(group)
        constraint = group["constraint"] and from_text(group["constraint"])
        for param in group["params"]:
            state, x = optimizer.state.get(param, {}), storage.real(param)
            if not (constraint and constraint.covers(x) and state.get("fitted_to")):
                continue
            x = shards.gather(x).to(working_dtype(x.dtype))
            fitted = constraint
            if not isinstance(constraint, Box) or constraint.has_radius:
                fitted = constraint.with_radius(float(state["radius"]))
            owed = storage.read(state, "owed", "signed", x.dtype) if "owed" in state else 0 * x
            owed = shards.gather(owed)
            gap = None
            if param.grad is not None:
                sign = -1 if group["maximize"] else 1
                g = sign * storage.real(shards.gather(param.grad).to_dense()).to(x.dtype)
                g += (0 if group.get("decoupled_weight_decay") else group["weight_decay"]) * x
                gap = float(ops.dot(g, x - fitted.lmo(g)))
            found.append(Diagnosis(optimizer.name_of(param), *_extent(fitted, x, owed), gap))
    return found


def _extent(fitted: ConvexSet, x: Tensor, owed: Tensor) -> tuple[float, float, float]:
    if isinstance(fitted, Box):
        low, high = fitted.bounds()
        radius = (high - low) / 2
        room = float(torch.minimum(x - low, high - x).min())
        fill = 1 - room / radius if 0 < room < radius else float(room <= 0)
        return radius, fill, float(owed.abs().max()) / radius
    radius = fitted.absolute_radius()
    norm = fitted.norm(x) if isinstance(fitted, Ball) else x.sum()
    return radius, float(norm) / radius, float(ops.norm(owed)) / radius
