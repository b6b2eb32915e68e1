"""The rules that were designed for a Frank-Wolfe step."""

from wolfling.ops import Value, dot, lerp, maximum, minimum, ratio, sqrt
from wolfling.rules.adaptive import bounded
from wolfling.rules.base import SCALAR, SIGNED, SQUARE, Move, Options, State, rule


@rule(exp_avg=SIGNED, exp_avg_sq=SQUARE, mean_sq=SCALAR)
def fwadabound(g: Value, s: State, o: Options) -> Move:
    beta = o.beta1 * o.beta1_decay ** (s.t - 1)
    s["exp_avg"] = u = lerp(s["exp_avg"], g, 1 - beta)

    def limit(per_weight: bool) -> Value:
        name, square = ("exp_avg_sq", g * g) if per_weight else ("mean_sq", dot(g, g) / s.count)
        before = s[name]
        s[name] = after = o.beta2 * before + (1 - o.beta2) * square
        rate = o.lr / (sqrt(maximum(after, before)) + o.eps)
        return minimum(bounded(rate, o.final_lr, o.gamma, s.t) * (1 / sqrt(s.t)), 1.0)

    return Move(-o.gain * o.lr / 2 * u, limit=limit, safeguards=o.safeguards)


@rule(exp_avg=SIGNED)
def sfw(g: Value, s: State, o: Options) -> Move:
    s["exp_avg"] = m = lerp(s["exp_avg"], g, 1 - o.momentum)

    def stride(length: Value, distance: Value) -> Value:
        return minimum(ratio(length, distance) if o.rescale else o.lr, 1.0)

    return Move(-o.lr * m, stride=stride)
