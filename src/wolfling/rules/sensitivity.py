"""The gradient-sensitive factor."""

import math
from dataclasses import dataclass
from typing import ClassVar

from wolfling.ops import Value, exp2, number, ratio
from wolfling.ranges import Range, check_choice
from wolfling.rules.state import SIGNED, Slot


@dataclass(frozen=True)
class GradientSensitive:
    """Lengthen a weight's step where two successive gradients agree, and shorten it where not.

    The move is multiplied by `k = 2 / (1 + base^(−s))`, which lies between 0 and 2. With `g` the
    gradient and `q` the one before it, `s = g·q`. This form is reconstructed from the prose of Liu
    et al. (2021, doi:10.1155/2021/6671830), not copied from their equations. On a network with a
    mean loss `g·q` is tiny and `k` stays at 1.

    Args:
        base: At least 1. A larger base makes `k` steeper.
        normalize: Take `s = 2·g·q / (g² + q²)`, which does not depend on the scale of the loss.

    Examples:
        >>> factor = wf.GradientSensitive(base=3, normalize=True)
        >>> round(factor.factor(0.1, 0.1), 2), round(factor.factor(0.1, -0.1), 2)
        (1.5, 0.5)
        >>> optimizer = wf.SGD(nn.Linear(2, 1).parameters(), sensitivity=factor)
    """

    slots: ClassVar[dict[str, Slot]] = {"previous_grad": SIGNED}
    base: float = 15
    normalize: bool = False

    def __post_init__(self) -> None:
        Range(1).check_field(self, "base")
        check_choice("GradientSensitive's normalize", self.normalize, (False, True))

    def factor(self, g: Value, q: Value) -> Value:
        agreement = ratio(2 * g * q, g * g + q * q) if self.normalize else g * q
        return 2 / (1 + exp2(number(-math.log2(self.base), g) * agreement))
