"""`sparsity="fixed"`: a weight that is zero stays zero, and no other becomes zero.

So the weights are their own mask. This needs no buffer, and nothing from any other tensor.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from wolfling.methods.base import Method, Start
from wolfling.model.selection import is_covered
from wolfling.ops import Value, where
from wolfling.rules.base import SCALAR, Move, Slot, State

_HOLDS, _IS_DECIDED = "holds_zeros", "zeros_decided"


@dataclass(frozen=True)
class FixedZeros(Method):
    """Takes another method's step on the weights that are not zero.

    A tensor that is all zeros at its first step has yet to be trained, and stays free.
    """

    inner: Method

    @property
    def name(self) -> str:
        return self.inner.name or "sparsity='fixed'"

    @property
    def slots(self) -> dict[str, Slot]:
        return self.inner.slots | {_HOLDS: SCALAR}

    @property
    def metadata(self) -> tuple[str, ...]:
        return (*self.inner.metadata, _IS_DECIDED)

    @property
    def step_sizes(self) -> Literal["weight", "tensor"] | None:
        return self.inner.step_sizes

    @property
    def remembers_weights(self) -> bool:
        return self.inner.remembers_weights

    @property
    def fallback(self) -> Method:
        return self.inner

    def for_tensor(self, weight: Tensor) -> Method:
        inner = self.inner.for_tensor(weight)
        return FixedZeros(inner) if is_covered(weight) else inner

    def gradient(self, g: Value, s: State) -> Value:
        """A masked layer's gradient. Multiplying by the mask does not hide a NaN."""
        return self.inner.gradient(where(_is_held(s), 0.0, 1.0) * g, s)

    def apply(self, move: Move, s: State) -> None:
        before, is_held = s["weight"], _is_held(s)
        self.inner.apply(replace(move, delta=where(is_held, 0.0, 1.0) * move.delta), s)
        after = s["weight"]
        # A weight that landed on zero, or was rounded to it, would be lost for good.
        least = 2.0**-24 if s.dtype == torch.float16 else 2.0**-60
        vanishes = (s[_HOLDS] > 0) & (abs(after) < least)
        alive = where(vanishes, where(before < 0, -least, least), after)
        s["weight"] = where(is_held, after - after, alive)

    def needs_fit(self, state: Mapping[str, Any], dtype: torch.dtype) -> bool:
        return not state[_IS_DECIDED] or self.inner.needs_fit(state, dtype)

    def fit(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        own = {} if state[_IS_DECIDED] else {_IS_DECIDED: 1, _HOLDS: float(weight.any())}
        if not self.inner.needs_fit(state, weight.dtype):
            return weight, own
        fitted, values = self.inner.fit(weight, state)
        return fitted, values | own

    def restart(self, weight: Tensor, state: Mapping[str, Any]) -> Start:
        return self.inner.restart(weight, state)


def _is_held(s: State) -> Value:
    return (s["weight"] == 0) & (s[_HOLDS] > 0)
