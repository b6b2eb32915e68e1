"""The rules that `torch.optim` also has, under its names for state."""

from wolfling.ops import Value, lerp, maximum, sqrt, where
from wolfling.ranges import NON_NEGATIVE, UNIT
from wolfling.rules.base import SIGNED, SQUARE, Move, Options, Slot, State, rule
from wolfling.rules.options import BETAS, FLAG, Option

OPTIONAL = Slot(is_optional=True)
OPTIONAL_SQUARE = Slot(is_square=True, is_optional=True)
MOMENTS = {"exp_avg": SIGNED, "exp_avg_sq": SQUARE}
MOMENT_OPTIONS: dict[str, Option] = {"betas": BETAS, "eps": NON_NEGATIVE}


def moments(g: Value, s: State, o: Options) -> tuple[Value, Value]:
    """Advance Adam's two raw moments and return them."""
    s["exp_avg"] = m = lerp(s["exp_avg"], g, 1 - o.beta1)
    s["exp_avg_sq"] = v = o.beta2 * s["exp_avg_sq"] + (1 - o.beta2) * g * g
    return m, v


def running_maximum(v: Value, s: State) -> Value:
    """AMSGrad's second moment."""
    s["max_exp_avg_sq"] = maximum(v, s["max_exp_avg_sq"])
    return s["max_exp_avg_sq"]


@rule(
    state={"momentum_buffer": OPTIONAL},
    options={"momentum": NON_NEGATIVE, "dampening": UNIT, "nesterov": FLAG},
    takes_sparse=True,
)
def sgd(g: Value, s: State, o: Options) -> Move:
    if o.nesterov and (o.dampening or not o.momentum):
        raise ValueError("nesterov=True needs a momentum above 0 and a dampening of 0")
    if o.momentum:
        damped = where(s.t > 1, 1 - o.dampening, 1.0) * g if o.dampening else g
        s["momentum_buffer"] = velocity = o.momentum * s["momentum_buffer"] + damped
        g = g + o.momentum * velocity if o.nesterov else velocity
    return Move(-o.lr * g)


@rule(
    state={"sum": Slot(is_square=True, start="initial_accumulator_value")},
    options=dict.fromkeys(("lr_decay", "initial_accumulator_value", "eps"), NON_NEGATIVE),
    takes_sparse=True,
    second_moment="sum",
)
def adagrad(g: Value, s: State, o: Options) -> Move:
    s["sum"] = s["sum"] + g * g
    scale = sqrt(s["sum"]) + o.eps
    return Move(-o.lr / (1 + (s.t - 1) * o.lr_decay) * g / scale, scale)


@rule(
    state={"square_avg": SQUARE, "acc_delta": SQUARE},
    options={"rho": UNIT, "eps": NON_NEGATIVE},
    second_moment="square_avg",
)
def adadelta(g: Value, s: State, o: Options) -> Move:
    _ = s.t  # torch counts this rule's steps, though it has no use for them.
    s["square_avg"] = o.rho * s["square_avg"] + (1 - o.rho) * g * g
    rate = sqrt((s["acc_delta"] + o.eps) / (s["square_avg"] + o.eps))
    delta = rate * g
    s["acc_delta"] = o.rho * s["acc_delta"] + (1 - o.rho) * delta * delta
    return Move(-o.lr * delta, 1 / rate)


@rule(
    state={"square_avg": SQUARE, "grad_avg": OPTIONAL, "momentum_buffer": OPTIONAL},
    options={**dict.fromkeys(("alpha", "eps", "momentum"), NON_NEGATIVE), "centered": FLAG},
    second_moment="square_avg",
)
def rmsprop(g: Value, s: State, o: Options) -> Move:
    _ = s.t  # As in Adadelta.
    s["square_avg"] = v = o.alpha * s["square_avg"] + (1 - o.alpha) * g * g
    if o.centered:
        s["grad_avg"] = mean = lerp(s["grad_avg"], g, 1 - o.alpha)
        v = maximum(v - mean * mean, s.resolution * v)  # A smaller difference is only rounding.
    scale = sqrt(v) + o.eps
    direction = g / scale
    if o.momentum:
        s["momentum_buffer"] = direction = o.momentum * s["momentum_buffer"] + direction
    return Move(-o.lr * direction, scale)


@rule(
    state={**MOMENTS, "max_exp_avg_sq": OPTIONAL_SQUARE},
    options={**MOMENT_OPTIONS, "amsgrad": FLAG, "decoupled_weight_decay": FLAG},
    second_moment="exp_avg_sq",
)
def adam(g: Value, s: State, o: Options) -> Move:
    m, v = moments(g, s, o)
    if o.amsgrad:
        v = running_maximum(v, s)
    scale = sqrt(v) * (1 / sqrt(1 - o.beta2**s.t)) + o.eps
    return Move(-o.lr / (1 - o.beta1**s.t) * m / scale, scale)


@rule(
    state={**MOMENTS, "mu_product": Slot("scalar", start=1.0)},
    options={**MOMENT_OPTIONS, "momentum_decay": NON_NEGATIVE, "decoupled_weight_decay": FLAG},
    second_moment="exp_avg_sq",
)
def nadam(g: Value, s: State, o: Options) -> Move:
    m, v = moments(g, s, o)
    mu, mu_next = (o.beta1 * (1 - 0.5 * 0.96 ** (t * o.momentum_decay)) for t in (s.t, s.t + 1))
    s["mu_product"] = product = s["mu_product"] * mu
    scale = sqrt(v) * (1 / sqrt(1 - o.beta2**s.t)) + o.eps
    now, ahead = (1 - mu) / (1 - product), mu_next / (1 - product * mu_next)
    return Move((-o.lr * now * g - o.lr * ahead * m) / scale, scale)
