"""The rules that were designed for a Frank-Wolfe step."""

from wolfling.ops import Value, dot, lerp, maximum, minimum, ratio, sqrt, where
from wolfling.ranges import BELOW_ONE, POSITIVE, UNIT
from wolfling.rules.adaptive import BOUND_OPTIONS, bounded
from wolfling.rules.base import SIGNED, Move, Options, Slot, State, rule
from wolfling.rules.classic import MOMENT_OPTIONS, OPTIONAL_SQUARE, adam
from wolfling.rules.muon import NEGLIGIBLE
from wolfling.rules.options import FLAG, choice


@rule(
    state={
        "exp_avg": SIGNED,
        "exp_avg_sq": OPTIONAL_SQUARE,
        "mean_sq": Slot("scalar", is_optional=True),
    },
    options={
        **MOMENT_OPTIONS,
        **BOUND_OPTIONS,
        "gain": POSITIVE,
        "beta1_decay": UNIT,
        "safeguards": FLAG,
    },
)
def fwadabound(g: Value, s: State, o: Options) -> Move:
    beta = o.beta1 * o.beta1_decay ** (s.t - 1)
    s["exp_avg"] = u = lerp(s["exp_avg"], g, 1 - beta)
    delta = -o.gain * o.lr / 2 * u
    if s.step_sizes is None:
        return Move(delta)
    per_weight = s.step_sizes == "weight"
    name, square = ("exp_avg_sq", g * g) if per_weight else ("mean_sq", dot(g, g) / s.count)
    before = s[name]
    s[name] = after = o.beta2 * before + (1 - o.beta2) * square
    rate = o.lr / (sqrt(maximum(after, before)) + o.eps)
    return Move(delta, limit=_limit(rate, o.final_lr, s, o), safeguards=o.safeguards)


def _limit(rate: Value, final_lr: Value, s: State, o: Options) -> Value:
    """FWAdaBound's step size: a rate between AdaBound's bounds, over √t."""
    return minimum(bounded(rate, final_lr, o.gamma, s.t) * (1 / sqrt(s.t)), 1.0)


@rule(
    state={"exp_avg": SIGNED, "exp_avg_sq": OPTIONAL_SQUARE},
    options={**MOMENT_OPTIONS, "gamma": POSITIVE, "adam_multiple": POSITIVE},
)
def spectral_fwadabound(g: Value, s: State, o: Options) -> Move:
    """`fwadabound` as η grows without end and its rate falls to the lower bound.

    The latest momentum then outweighs all that is owed, and the step size no longer reads `d`.
    So neither is stored, and only the gradients' directions count.
    """
    size = _limit(0.0, o.lr, s, o)
    if s.step_sizes is None:  # No ball covers this tensor.
        options = vars(o) | {"lr": o.adam_multiple * size, "amsgrad": False}
        return adam.move(g, s, Options(**options))
    s["exp_avg"] = u = lerp(s["exp_avg"], g, 1 - o.beta1)
    return Move(where(abs(u) < NEGLIGIBLE, 0.0, -u), step_size=lambda length, distance: size)


@rule(
    state={"exp_avg": SIGNED}, options={"momentum": BELOW_ONE, "rescale": choice("gradient", None)}
)
def sfw(g: Value, s: State, o: Options) -> Move:
    s["exp_avg"] = m = lerp(s["exp_avg"], g, 1 - o.momentum)

    def step_size(length: Value, distance: Value) -> Value:
        return minimum(ratio(length, distance) if o.rescale else o.lr, 1.0)

    return Move(-o.lr * m, step_size=step_size)
