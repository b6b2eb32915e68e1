"""What a user can ask of an optimizer: how large its state is, and where its tensors stand."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wolfling import ops
from wolfling._compat.optimizers import inner_tensors
from wolfling.engine import shards, stored, strides
from wolfling.engine.formats import working_dtype
from wolfling.methods.constrained import Constrained
from wolfling.optim import wrappers
from wolfling.optim.backward import SpentGradient
from wolfling.optim.base import Optimizer
from wolfling.optim.options import Group
from wolfling.sparsity import records
from wolfling.sparsity.fixed import FixedZeros


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Return the bytes of all the tensors in the state of any PyTorch optimizer.

    Args:
        optimizer: This library's or another's. It has no state before its first step.

    Examples:
        >>> x = torch.ones(1000, requires_grad=True)
        >>> x.sum().backward()
        >>> optimizer = wf.Adam([x], state_dtype=torch.bfloat16)
        >>> optimizer.step()
        >>> wf.state_bytes(optimizer)
        4004
    """

    def size(value: object) -> int:
        if isinstance(value, Tensor):
            return sum(map(size, inner)) if (inner := inner_tensors(value)) else value.nbytes
        if isinstance(value, Mapping):
            value = list(value.values())
        return sum(map(size, value)) if isinstance(value, list | tuple) else 0

    return size(optimizer.state)


@dataclass(frozen=True)
class Diagnosis:
    """How one tensor stands in its set, or in its sparsity budget.

    Attributes:
        name: The parameter's name, if the optimizer was given the model or names.
        radius: The radius now in force. For a box, half its width. Under `Sparsity`, None.
        fill: The tensor's norm over the radius: near 1, the radius binds. Under `Sparsity`, the
            share of its entries that are not zero.
        owed: The length of the move still owed over the radius, by the largest entry on a box
            and by the L2 norm elsewhere. It stays near 0 while the radius does not bind. Under
            `Sparsity`, the length of what is pruned away over the length of the weights.
        gap: The Frank-Wolfe gap of the current gradient, or None if there is none. On a convex
            problem, the loss is within the sum of the gaps of its least value in the set.
        sparsity: The share of the tensor's entries that are zero.
        level: Under `Sparsity`, the level that its ramp has reached.

    Examples:
        >>> model = nn.Linear(100, 50)
        >>> optimizer = wf.SGD(model.named_parameters(), sparsity=wf.Sparsity(0.5, total_steps=0))
        >>> optimizer.step()
        >>> (tensor,) = wf.diagnose(optimizer)
        >>> tensor.name, tensor.sparsity
        ('weight', 0.5)
    """

    name: str
    radius: float | None
    fill: float
    owed: float
    gap: float | None
    sparsity: float
    level: float | None = None


@torch.no_grad()
def diagnose(optimizer: Any) -> list[Diagnosis]:
    """Describe each tensor that has been stepped inside a set or under `sparsity=`.

    Call it before `zero_grad`, as the gap needs the gradient.

    Args:
        optimizer: One of this library's, or a trainer's wrapper around it.

    Examples:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = wf.SGD(model.named_parameters(), constraint=wf.L2Ball(radius=1e-3))
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> [(tensor.name, tensor.radius > 0) for tensor in wf.diagnose(optimizer)]
        [('weight', True), ('bias', True)]
    """
    optimizer, found = _unwrap(optimizer), []
    groups = optimizer.param_groups
    names = optimizer._groups.names(groups)
    every_settings = optimizer._groups.read(groups, optimizer.defaults)
    for group, settings in zip(groups, every_settings, strict=True):
        covered = set(records.covered(group)) if records.has_level(group) else set()
        for index, param in enumerate(group["params"]):
            state = optimizer.state.get(param, {})
            method = settings.spec_for(param, index).method
            is_fixed = isinstance(method, FixedZeros) and bool(state)
            method = method.inner if isinstance(method, FixedZeros) else method
            in_set = method if isinstance(method, Constrained) and state.get("fitted_to") else None
            if not (in_set or is_fixed or param in covered):
                continue
            x = shards.gather(strides.real(param))
            x = x.to(working_dtype(x.dtype))
            owed = shards.gather(stored.read(state, "owed", x.dtype)) if "owed" in state else 0 * x
            name, zeros = names[param], 1 - int(x.count_nonzero()) / x.numel()
            if in_set:
                found.append(Diagnosis(name, *_in_set(in_set, group, param, state, x, owed), zeros))
            else:
                level = None if is_fixed else records.level_reached(group)
                pruned = 0.0 if is_fixed else float(ops.ratio(ops.norm(owed), ops.norm(x)))
                found.append(Diagnosis(name, None, 1 - zeros, pruned, None, zeros, level))
    return found


def _unwrap(optimizer: Any) -> Optimizer:
    if not isinstance(inner := wrappers.unwrapped(optimizer), Optimizer):
        raise TypeError(f"diagnose needs a wolfling optimizer, not {type(inner).__name__}")
    return inner


def _in_set(
    method: Constrained, group: Group, param: Tensor, state: stored.Stored, x: Tensor, owed: Tensor
) -> tuple[float, float, float, float | None]:
    fitted = method.constraint
    if getattr(fitted, "has_radius", True):
        fitted = fitted.with_radius(float(state["radius"]))
    fitted, radius = fitted.extent(x)
    gap = None
    if param.grad is not None and not isinstance(param.grad, SpentGradient):
        g = strides.real(shards.gather(param.grad).to_dense()).to(x.dtype)
        decay = 0 if group.get("decoupled_weight_decay") else group["weight_decay"]
        g = (-g if group["maximize"] else g) + decay * x
        gap = float(ops.dot(g, x - fitted.lmo(g)))
    length = owed.abs().max() if fitted.per_weight else ops.norm(owed)
    return radius, fitted.fill(x), float(length) / radius, gap
