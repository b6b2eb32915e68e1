"""One tensor's step, from its gradient to its new weights. Every back end runs this code."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from wolfling.engine.recipe import Recipe
from wolfling.ops import Value, clamp, dot, maximum, minimum, norm, ratio, where, whole
from wolfling.rules.base import Move, Options, State
from wolfling.sets import Ball, Box, ConvexSet

MOST_OWED = 4
"""The move still owed is at most this many times as long as the vertex."""


def update(recipe: Recipe, dtype: torch.dtype, s: State, o: Options) -> None:
    """Advance `s`, which holds the gradient and the weights, of type `dtype`, beside the state."""
    move = propose(recipe, s, o)
    constraint = recipe.constraint
    if constraint is None:
        s["weight"] = s["weight"] + move.delta
    elif move.stride and recipe.method != "project":
        classic_step(constraint, dtype, move, s)
    elif isinstance(constraint, Box):
        box_step(constraint, dtype, Move(move.delta) if recipe.method == "project" else move, s)
    else:
        if (recipe.metric or constraint.metric) == "euclidean":
            move = replace(move, preconditioner=None)
        (projected_step if recipe.method == "project" else ball_step)(constraint, move, s)


def rest(recipe: Recipe, dtype: torch.dtype, s: State, o: Options) -> None:
    """The step at `lr=0`: the rule's state advances, and the weights are not even written."""
    move = propose(recipe, s, o)
    if move.limit and recipe.constraint and recipe.method != "project":
        move.limit(isinstance(recipe.constraint, Box))


def screen(recipe: Recipe, dtype: torch.dtype, s: State, o: Options) -> Value:
    """Return a number that is finite only if the gradient is, and its square too."""
    return dot(s["grad"], s["grad"])


def propose(recipe: Recipe, s: State, o: Options) -> Move:
    """The unconstrained move: the rule's, scaled by the factor, with weight decay."""
    g = -s["grad"] if o.maximize else s["grad"]
    decoupled = getattr(o, "decoupled_weight_decay", False)
    if o.weight_decay and not decoupled:
        g = g + o.weight_decay * s["weight"]
    factor = recipe.sensitivity and recipe.sensitivity.factor(g, s["previous_grad"])
    move = recipe.rule.move(g, s, o)
    if factor is not None:
        s["previous_grad"] = g
        move = replace(move, delta=factor * move.delta)
    if o.weight_decay and decoupled:
        move = replace(move, delta=move.delta - o.lr * o.weight_decay * s["weight"])
    return move


def box_step(box: Box, dtype: torch.dtype, move: Move, s: State) -> None:
    """The Frank-Wolfe step for each weight on its own. With no limit, it is a projection."""
    x, step = s["weight"], move.delta
    low, high = box_bounds(box, dtype, s, needs_corners=not move.safeguards)
    if move.limit:
        limit, owed = move.limit(True), s["owed"] + move.delta
        if move.safeguards:
            down, up = low - x, high - x
            owed = clamp(owed, down, up)
            step = clamp(owed, limit * down, limit * up)
        else:
            step = limit * (corner(owed, x, low, high) - x)
        s["owed"] = owed - step
    # The last term is NaN where the gradient is not finite, which the clamp must not hide.
    s["weight"] = clamp(x + step, low, high) + 0.0 * s["grad"]


def ball_step(ball: ConvexSet, move: Move, s: State) -> None:
    """Pay off the move still owed with one step towards the vertex that it points at."""

    def weigh(vector: Value) -> Value:
        return vector if move.preconditioner is None else move.preconditioner * vector

    x, owed = s["weight"], s["owed"] + move.delta
    radius, kept = tighten(ball, s)
    if kept is not None:  # What the smaller ball cuts off is owed, so the largest weights return.
        x, owed = kept * x, owed + (1 - kept) * x
    s["owed"] = owed
    pull = weigh(owed)
    vertex = radius * ball.vertex(pull, s["warm_start"])
    path = vertex - x
    size = move.limit(False) if move.limit else 1.0
    if move.safeguards:
        bound = minimum(ratio(MOST_OWED * norm(vertex), norm(owed)), 1.0)
        best = ratio(bound * dot(pull, path), dot(weigh(path), path))
        size, owed = where(best > 0, minimum(best, size), 0.0), bound * owed
    else:
        size = where(norm(owed) > 0, size, 0.0)
    s["weight"], s["owed"] = x + size * path, owed - size * path


def classic_step(constraint: ConvexSet, dtype: torch.dtype, move: Move, s: State) -> None:
    """Step towards the vertex that the move points at, and owe nothing."""
    assert move.stride
    x, length = s["weight"], norm(move.delta)
    if isinstance(constraint, Box):
        low, high = box_bounds(constraint, dtype, s, needs_corners=True)
        path = corner(move.delta, x, low, high) - x
    else:
        radius, kept = tighten(constraint, s)
        x = x if kept is None else kept * x
        path = radius * constraint.vertex(move.delta, s["warm_start"]) - x
    x = x + where(length > 0, move.stride(length, norm(path)), 0.0) * path
    s["weight"] = clamp(x, low, high) if isinstance(constraint, Box) else x


def projected_step(constraint: ConvexSet, move: Move, s: State) -> None:
    name = type(constraint).__name__
    weights = () if move.preconditioner is None else (move.preconditioner,)
    if type(constraint).project is ConvexSet.project:
        raise ValueError(f"{name} has no projection, so it needs method='frank-wolfe'")
    if weights and not constraint.weighted_projection:
        raise ValueError(
            f"{name} has only a Euclidean projection, with which an adaptive rule settles at the "
            "wrong point: use method='frank-wolfe', or accept that with metric='euclidean'"
        )

    def project(x: Tensor, radius: Value, *weights: Tensor) -> Tensor:
        return constraint.with_radius(float(radius)).project(x, *weights)

    s["weight"] = whole(project, s["weight"] + move.delta, tighten(constraint, s)[0], *weights)


def tighten(constraint: ConvexSet, s: State) -> tuple[Value, Value | None]:
    """Return this step's radius and, if it ramps down, its ratio to the last step's."""
    if not (isinstance(constraint, Ball) and constraint.tightens):
        return s["radius"], None
    before, s["radius"] = s["radius"], s["next_radius"]
    s["next_radius"] = maximum(s["taper"] * s["radius"], s["last_radius"])
    return s["radius"], s["radius"] / before


def box_bounds(box: Box, dtype: torch.dtype, s: State, needs_corners: bool) -> tuple[Value, Value]:
    if box.has_radius:
        return -s["radius"], s["radius"]
    if needs_corners and not all(map(math.isfinite, box.bounds())):
        raise ValueError(f"this optimizer steps towards a corner, so {box} needs two finite bounds")
    return box.inner_bounds(dtype)


def corner(pull: Value, x: Value, low: Value, high: Value) -> Value:
    return where(pull > 0, high, where(pull < 0, low, x))
