"""What each phase of a step does to one tensor. Every back end works from a trace of this code."""

from dataclasses import replace

from wolfling.methods.average import follow_weights
from wolfling.methods.spec import StepSpec
from wolfling.ops import TraceError, Value, dot, minimum
from wolfling.rules.base import Move, Options, State


def measure_gradient(spec: StepSpec, s: State, o: Options) -> dict[str, Value]:
    """Sum the gradient's squares, which is finite only if the gradient is."""
    return {"squares": dot(s["grad"], s["grad"])}


def update(spec: StepSpec, s: State, o: Options) -> None:
    """Advance the rule's state and apply its move."""
    spec.method.apply(_propose(spec, s, o), s)
    if not spec.method.later_phases:  # Otherwise the weights are not final yet.
        follow_weights(s, o)


def advance_state(spec: StepSpec, s: State, o: Options) -> None:
    """The update at `lr=0`: the rule's state advances, and the weights are not even written."""
    _propose(spec, s, o)


def advance_average(spec: StepSpec, s: State, o: Options) -> None:
    """The update without a gradient: the average goes on towards the weights."""
    follow_weights(s, o)


def _propose(spec: StepSpec, s: State, o: Options) -> Move:
    """The unconstrained move: the rule's, scaled by the factor, with weight decay."""
    g = spec.method.gradient(-s["grad"] if o.maximize else s["grad"], s)
    if spec.clips:  # As `clip_grad_norm_` does it.
        g = g * minimum(o.max_grad_norm / (s.argument("grad_norm") + 1e-6), 1.0)
    decoupled = spec.rule.decouples_decay or vars(o).get("decoupled_weight_decay")
    if o.weight_decay and not decoupled:
        g = g + o.weight_decay * spec.method.position(s)
    factor = spec.sensitivity and spec.sensitivity.factor(g, s["previous_grad"])
    move = spec.rule.move(g, s, o)
    if not isinstance(move, Move):
        raise TraceError(f"a rule that returns {type(move).__name__}", "return Move(delta)")
    if factor is not None:
        s["previous_grad"] = g
        move = replace(move, delta=factor * move.delta)
    move = replace(move, delta=spec.method.amplify(move.delta, s))
    if o.weight_decay and decoupled:
        move = replace(move, delta=move.delta - o.lr * o.weight_decay * spec.method.position(s))
    return move
