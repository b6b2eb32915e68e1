"""The moving average of the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from wolfling.ops import lerp
from wolfling.rules.base import SCALAR, Options, Slot, State

# Rounding errors pile up for as long as an average remembers, so it has full precision.
SLOTS = {"average": Slot(start="weight", least_precision=torch.float32), "average_mass": SCALAR}


def follow_weights(s: State, o: Options) -> None:
    """Take the weights into their average, which is corrected for its start as Adam's are.

    The mass is `1 − ema^t`, the sum of the shares that the steps so far have in the average.
    """
    if o.ema is not None:
        s["average_mass"] = mass = lerp(s["average_mass"], 1.0, 1 - o.ema)
        s["average"] = lerp(s["average"], s["weight"], (1 - o.ema) / mass)


def restart(state: Mapping[str, Tensor], weight: Tensor) -> None:
    """Forget the weights that came before these."""
    state["average"].copy_(weight)
    state["average_mass"].zero_()
