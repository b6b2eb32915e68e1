"""The online game: commit to a point, see a convex loss, pay it, and step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from wolfling.lab import schedules
from wolfling.lab.contenders import MakeOptimizer
from wolfling.lab.errors import InputError
from wolfling.lab.online.hindsight import differentiate, minimize
from wolfling.lab.training import seed_generators
from wolfling.sets import ConvexSet


@dataclass(frozen=True)
class Stream:
    """A sequence of convex losses over a convex set.

    Attributes:
        start: The first point played.
        constraint: A set with an absolute `radius`, or a box with its bounds.
        draw: Given a number of rounds, returns tensors that have one row per round.
        loss: Given a point and some rows of each of those tensors, returns their total loss.
    """

    start: Tensor
    constraint: ConvexSet
    draw: Callable[[int], Sequence[Tensor]]
    loss: Callable[..., Tensor]


@dataclass(frozen=True)
class Game:
    """The record of one game.

    Attributes:
        regret: The total loss paid, less that of `best`.
        points: The point played in each round.
        best: The best fixed point in hindsight, as found numerically.
        gap: A bound on how much `regret` is understated, because `best` is not exact.
    """

    regret: float
    points: Tensor
    best: Tensor
    gap: float


def play(
    stream: Stream,
    optimizer: MakeOptimizer,
    rounds: int,
    *,
    seed: int = 0,
    schedule: schedules.Schedule = schedules.constant,
) -> Game:
    """Play an optimizer against a stream.

    Args:
        stream: The losses and their set.
        optimizer: Builds the optimizer from a list of one parameter. It must keep that
            parameter in `stream.constraint`, since regret outside the set means nothing.
        rounds: The horizon T.
        seed: Fixes the losses that are drawn.
        schedule: The factor on the learning rate in each round.
    """
    if rounds < 1:
        raise InputError(f"rounds must be at least 1, not {rounds}.")
    seed_generators(seed)
    data = stream.draw(rounds)
    if any(len(rows) != rounds for rows in data):
        raise InputError(f"draw({rounds}) must return tensors of {rounds} rows each.")
    x = nn.Parameter(stream.start.clone())
    player = optimizer([x])
    scheduler = torch.optim.lr_scheduler.LambdaLR(player, lambda t: schedule(t, rounds))
    points, paid = x.new_empty(rounds, *x.shape), 0.0
    for t, rows in enumerate(zip(*(tensor.split(1) for tensor in data), strict=True)):
        points[t] = x.detach()
        _check_inside(points[t], stream.constraint, t)
        loss, x.grad = differentiate(lambda x, rows=rows: stream.loss(x, *rows), x)
        paid += loss
        player.step()
        scheduler.step()

    def total(x: Tensor) -> Tensor:
        return stream.loss(x, *data)

    best, least, gap = minimize(total, stream.start, stream.constraint)
    return Game(paid - least, points, best, gap)


def _check_inside(x: Tensor, constraint: ConvexSet, played: int) -> None:
    distance = (constraint.project(x) - x).norm().item()
    if not distance <= 1e-3 * (1e-3 + x.norm().item()):
        raise InputError(
            f"After {played} rounds the point is {distance:.2g} outside the stream's set. "
            "Start inside it, and give the optimizer constraint=stream.constraint."
        )


def fit_slope(rounds: Sequence[int], regrets: Sequence[float]) -> tuple[float, float]:
    """Fit `regret = c·T^slope` to some games; return the slope and its standard error."""
    if len(rounds) < 3 or len(set(rounds)) < 2 or not all(regret > 0 for regret in regrets):
        raise InputError("A slope needs three or more positive regrets, at different horizons.")
    (slope, _), covariance = np.polyfit(np.log(rounds), np.log(regrets), 1, cov=True)
    return float(slope), math.sqrt(covariance[0, 0])
