"""The variants of Adam that the two papers compare themselves with."""

import math

from wolfling.ops import Value, clamp, exp2, ratio, sqrt, where
from wolfling.ranges import POSITIVE, UNIT
from wolfling.rules.base import SIGNED, SQUARE, Move, Options, State, rule
from wolfling.rules.classic import (
    MOMENT_OPTIONS,
    MOMENTS,
    OPTIONAL_SQUARE,
    moments,
    running_maximum,
)
from wolfling.rules.options import FLAG

BOUND_OPTIONS = {"final_lr": POSITIVE, "gamma": POSITIVE}


def bounded(rate: Value, final: Value, gamma: Value, t: Value) -> Value:
    """Clip a rate between AdaBound's two bounds, which close in on `final`."""
    return clamp(rate, final * (1 - 1 / (gamma * t + 1)), final * (1 + 1 / (gamma * t)))


def corrected_lr(s: State, o: Options) -> Value:
    """The learning rate with both moments' bias corrections folded in."""
    return o.lr * sqrt(1 - o.beta2**s.t) / (1 - o.beta1**s.t)


@rule(
    state={**MOMENTS, "max_exp_avg_sq": OPTIONAL_SQUARE},
    options={**MOMENT_OPTIONS, **BOUND_OPTIONS, "base_lr": POSITIVE, "amsbound": FLAG},
    second_moment="exp_avg_sq",
)
def adabound(g: Value, s: State, o: Options) -> Move:
    m, v = moments(g, s, o)
    if o.amsbound:
        v = running_maximum(v, s)
    final = o.final_lr * o.lr / o.base_lr
    rate = bounded(corrected_lr(s, o) / (sqrt(v) + o.eps), final, o.gamma, s.t)
    return Move(-rate * m, ratio(1.0, rate))


@rule(
    state={**MOMENTS, "previous_grad": SIGNED}, options=MOMENT_OPTIONS, second_moment="exp_avg_sq"
)
def diffgrad(g: Value, s: State, o: Options) -> Move:
    m, v = moments(g, s, o)
    friction = 1 + exp2(-math.log2(math.e) * abs(g - s["previous_grad"]))
    s["previous_grad"] = g
    scale = sqrt(v) + o.eps
    return Move(-corrected_lr(s, o) * m / (friction * scale), scale)


@rule(
    state={**MOMENTS, "hybrid": SQUARE},
    options={**MOMENT_OPTIONS, "k1": UNIT, "k2": POSITIVE},
    second_moment="exp_avg_sq",
)
def adahmg(g: Value, s: State, o: Options) -> Move:
    m, v = moments(g, s, o)
    h = s["hybrid"]
    # Above 1/k1 the recurrence can only overflow. Restart it from 1/(2·k1), the one point from
    # which it settles for every v that lets it settle at all.
    s["hybrid"] = where(o.k1 * h > 1, ratio(0.25, o.k1), o.k1 * h * h) + o.k2 * v
    scale = sqrt(s["hybrid"]) + o.eps
    return Move(-corrected_lr(s, o) * m / scale, scale)
