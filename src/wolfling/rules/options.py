"""The types of options: numbers that are read on every step, and values that decide the code."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

from wolfling.ranges import BELOW_ONE, Range, check_choice


@dataclass(frozen=True)
class Pair:
    """Two numbers in one option, which a rule reads under a name each."""

    names: tuple[str, str]
    allowed: Range


@dataclass(frozen=True)
class Static:
    """An option that a rule may branch or loop on. Changing it traces the step again.

    Attributes:
        check: Maps the option's name and value to what the rule sees, or raises `ValueError`.
    """

    check: Callable[[str, Any], Hashable]


Option: TypeAlias = Range | Pair | Static
"""A `Range` declares a number, which a scheduler may change on any step at no cost."""


def choice(*choices: Hashable) -> Static:
    """Declare an option that is one of a few values."""
    return Static(partial(check_choice, choices=choices))


def integer(low: int, high: int) -> Static:
    """Declare an option that is an integer from `low` to `high`."""

    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not (
            isinstance(value, Integral) and low <= int(value) <= high
        ):
            raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
        return int(value)

    return Static(check)


FLAG = choice(False, True)
BETAS = Pair(("beta1", "beta2"), BELOW_ONE)
