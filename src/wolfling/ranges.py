"""Checks on the values that users give for options."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Range:
    """An interval of numbers. `ends` holds its two brackets, as in `"[)"`."""

    low: float
    high: float = math.inf
    ends: str = "[)"

    def check(self, name: str, value: Any) -> float:
        """Return `value` as a float, or raise an error that names it and this interval."""
        try:
            number = math.nan if isinstance(value, str) else float(value)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if (
            self.low < number < self.high
            or (number == self.low and self.ends[0] == "[")
            or (number == self.high and self.ends[1] == "]")
        ):
            return number
        interval = f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}")

    def check_field(self, owner: Any, name: str) -> None:
        """Check a field of a frozen dataclass, and leave it a plain float."""
        number = self.check(f"{type(owner).__name__}'s {name}", getattr(owner, name))
        object.__setattr__(owner, name, number)


NON_NEGATIVE = Range(0)
POSITIVE = Range(0, ends="()")
UNIT = Range(0, 1, "[]")
BELOW_ONE = Range(0, 1, "[)")
FRACTION = Range(0, 1, "(]")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    """Return the choice that equals `value`, or raise an error that lists them all."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[choices.index(value)]
