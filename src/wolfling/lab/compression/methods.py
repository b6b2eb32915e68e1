"""The ways of training that a study compares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import wolfling as wf
from wolfling.compress import low_rank_groups, sparse_groups
from wolfling.compress.groups import Groups
from wolfling.lab.compression.cuts import By
from wolfling.lab.compression.gradual import GradualPruning


@dataclass(frozen=True)
class Goal:
    """What a run prepares for: a cut at this level, after this many steps."""

    by: By
    level: float
    steps: int


@dataclass(frozen=True)
class Method:
    """A way to train a model that will be cut down.

    Attributes:
        optimizer: Builds the optimizer from the model, the goal and a rate.
        lr: The default rate.
        per_level: Whether each level needs a run of its own.
    """

    name: str
    optimizer: Callable[[nn.Module, Goal, float], Optimizer]
    lr: float
    per_level: bool = False


ADAM = Method("Adam", lambda model, _, lr: torch.optim.Adam(model.parameters(), lr), 5e-3)


def built_in(by: By) -> dict[str, Method]:
    """Return the methods for a kind of cut, by their names on the command line."""
    if by == "rank":
        rival = {"adamw": Method("AdamW, decay 1", _decayed, 2e-3)}
    else:
        rival = {"gradual": Method("gradual pruning", _gradual, 5e-3, per_level=True)}
    ball = {"weight": "KSupport", "filter": "GroupKSupport", "rank": "SpectralKSupport"}[by]
    return {
        "wolfling": Method(f"Adam in {ball}", adam_in_balls, 1e-2 if by == "rank" else 4e-2),
        **rival,
        "sfw": Method("SFW", _sfw, 0.5),
        "adam": ADAM,
    }


def _groups(model: nn.Module, goal: Goal, lr: float, **options: Any) -> Groups:
    ramp = min(100, goal.steps // 4)
    if goal.by == "rank":
        return low_rank_groups(model, 1 - goal.level, lr=lr, ramp=ramp, **options)
    return sparse_groups(model, goal.level, by=goal.by, lr=lr, ramp=ramp, **options)


def adam_in_balls(model: nn.Module, goal: Goal, lr: float, **options: Any) -> Optimizer:
    """Build the recipe's Adam. The parameters outside the balls keep its usual rate."""
    return wf.Adam(_groups(model, goal, lr), lr=ADAM.lr, **options)


def _sfw(model: nn.Module, goal: Goal, lr: float) -> Optimizer:
    """SFW takes the same balls, but only learns in wider ones."""
    return wf.SFW(_groups(model, goal, lr, scale=10), lr)


def _gradual(model: nn.Module, goal: Goal, lr: float) -> Optimizer:
    assert goal.by != "rank"
    return GradualPruning(model, goal.by, goal.level, goal.steps, lr)


def _decayed(model: nn.Module, goal: Goal, lr: float) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), lr, weight_decay=1)
