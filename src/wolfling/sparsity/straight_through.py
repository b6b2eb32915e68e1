"""Straight-through sparse training: the weights are the largest entries of `z = x + owed`.

The update adds the rule's move to what is owed. A grouping's phases then rank the entries of `z` by
`score` and end in `write_kept`, and `track` notes what the next step needs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wolfling import ops
from wolfling.methods.average import follow_weights
from wolfling.methods.base import Method, Start
from wolfling.methods.spec import StepSpec
from wolfling.model.selection import is_covered
from wolfling.ops import Value, dot, where
from wolfling.rules.base import SCALAR, Move, Options, Slot, State

_FITTED = 1
_START_AT_ZERO = "mean_gradient", "reached", "travel"
_LEAST_NORM = 1e-12  # A tensor that starts at zero has kept nothing yet.
_LEAST_DENSITY = 0.01  # So that no move grows by more than about 3 times.
_LEAST_SENSITIVITY = 0.1  # A weight that no batch has used so far may still be needed.
_LEAST_REACHED = 0.9  # A tensor is a table while less of it than this has had a gradient.
_TABLE_BONUS = 2.0  # A rigid table's scores are raised by this multiple of themselves.
_MEMORY = 0.8  # The share of a tensor's kept norm, in logarithms, that each step carries over.
_TOLERANCE = 0.02  # For weights that were rounded or slightly edited.


@dataclass(frozen=True)
class StraightThrough(Method):
    """Keeps the tensors of more than `min_size` entries sparse. Each grouping has a subclass."""

    min_size: int

    @property
    def name(self) -> str:
        return "Sparsity"

    @property
    def slots(self) -> dict[str, Slot]:
        # A pruned weight lives in what is owed, where int8's rounding would bury its moves.
        scalars = dict.fromkeys(("kept_norm", "density", *_START_AT_ZERO), SCALAR)
        return {"owed": Slot(least_precision=torch.bfloat16), **scalars}

    @property
    def metadata(self) -> tuple[str, ...]:
        return ("fitted_to",)

    @property
    def remembers_weights(self) -> bool:
        return True

    def covers(self, weight: Tensor) -> bool:
        return is_covered(weight, self.min_size)

    def position(self, s: State) -> Value:
        return s["weight"] + s["owed"]

    def amplify(self, delta: Value, s: State) -> Value:
        # A sparse layer sums fewer weights, so each must go further to change its output as much.
        boost = 1 / ops.sqrt(ops.sqrt(ops.maximum(s["density"], _LEAST_DENSITY)))
        return where(s["weight"] == 0, 1.0, boost) * delta

    def apply(self, move: Move, s: State) -> None:
        s["owed"] = s["owed"] + move.delta

    def needs_fit(self, state: Mapping[str, Any], dtype: torch.dtype) -> bool:
        return state["fitted_to"] != _FITTED

    def fit(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        working = torch.promote_types(weight.dtype, torch.float32)
        norm = float(torch.linalg.vector_norm(weight, dtype=working))
        scalars = {"kept_norm": norm, "density": 1, **dict.fromkeys(_START_AT_ZERO, 0)}
        return weight, {"fitted_to": _FITTED, "owed": 0, **scalars}

    def restart(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        """Keep `travel`. A rigid tensor would trust second moments that a spike has swollen."""
        weight, values = self.fit(weight, state)
        del values["travel"]
        return weight, values


def rigidity(s: State) -> Value:
    """Return 1 for a tensor that the learning rate has hardly moved, and 0 for one it has remade.

    A rigid tensor, as in fine-tuning, cannot make up for damage. So it keeps the weights that the
    loss is sensitive to, and keeps them unshrunk. From scratch, both of those do harm.
    """
    return 1 / (1 + s["travel"] * s["travel"])


def is_table(s: State) -> Value:
    """Whether the batches use only a part of the tensor, as they do of an embedding.

    Its gradients then tell which tokens have come up, not which ones matter. And a row that is
    seldom trained cannot recover, so a rigid table gets a larger share of the budget.
    """
    return (s["reached"] > 0) & (s["reached"] < _LEAST_REACHED)


def gradient_size(spec: StepSpec, s: State) -> Value:
    """The root of the rule's second moment, or 0 if it has none."""
    return ops.sqrt(s[spec.rule.second_moment]) if spec.rule.second_moment else 0.0


def saliency(spec: StepSpec, s: State, z: Value) -> Value:
    """A magnitude, weighted in a rigid tensor by how large its gradients are for that tensor."""
    share = where((s["mean_gradient"] > 0) & ~is_table(s), rigidity(s), 0.0)
    relative = gradient_size(spec, s) * ops.ratio(share, s["mean_gradient"])
    return abs(z) * (relative + (1 - share + _LEAST_SENSITIVITY * share))


def score(spec: StepSpec, s: State, z: Value) -> Value:
    """LAMP's score: a saliency over the norm of those that its tensor keeps."""
    bonus = where(is_table(s), 1 + _TABLE_BONUS * rigidity(s), 1.0)
    return ops.single(saliency(spec, s, z) * (bonus / ops.maximum(s["kept_norm"], _LEAST_NORM)))


def write_kept(
    spec: StepSpec, s: State, o: Options, z: Value, scores: Value, is_removed: Value
) -> dict[str, Value]:
    """Give the weights what is kept of `z`, and owe the rest. Output the sums for `track`."""
    s.rounding_seed = s.argument("step") + 2**30  # Apart from the update's.
    kept = where(is_removed, 0.0, z)
    # Feather's threshold, with a floor so that the last entry to be kept is not zero.
    shrink = ops.cbrt(ops.maximum(2.0**-18, 1 - (s.argument("threshold") / scores) ** 3))
    s["weight"] = x = kept * ops.lerp(shrink, 1.0, rigidity(s))
    s["owed"] = z - x
    follow_weights(s, o)
    saliencies = saliency(spec, s, kept)
    size = gradient_size(spec, s) if spec.rule.second_moment else 0 * abs(x)
    return {
        "kept": dot(kept != 0, 1),
        "kept_squares": dot(saliencies, saliencies),
        "squares": dot(z, z),
        "gradients": dot(size, 1),
        "reached": dot(size > 0, 1),
    }


def track(spec: StepSpec, s: State, o: Options) -> None:
    """Update the tensor's own numbers. The arguments are `write_kept`'s outputs."""
    old, new = s["kept_norm"], ops.sqrt(s.argument("kept_squares"))
    s["kept_norm"] = where(old * new > 0, old**_MEMORY * new ** (1 - _MEMORY), new)
    s["density"] = s.argument("kept") / s.count
    s["mean_gradient"] = s.argument("gradients") / s.count
    s["reached"] = s.argument("reached") / s.count
    s["travel"] = s["travel"] + ops.ratio(o.lr, ops.sqrt(s.argument("squares") / s.count))


def could_have_written(weight: Tensor, owed: Tensor, density: Tensor) -> bool:
    """Tell whether a step could have left these weights together with this state.

    It keeps `density` of them, and only shrinks those, so what they owe has their own sign.
    """
    if not owed.any():
        return True
    kept = int(weight.count_nonzero())
    opposed = int((owed * weight.sign() < -_TOLERANCE * weight.abs()).count_nonzero())
    return opposed + abs(kept - float(density) * weight.numel()) <= _TOLERANCE * kept
