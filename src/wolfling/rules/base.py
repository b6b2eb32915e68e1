"""What a rule is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Literal, TypeAlias

from wolfling.ops import Value

Options: TypeAlias = SimpleNamespace
"""A group's options by name. A rule may branch on a flag, and on whether a number is zero."""


@dataclass(frozen=True)
class Slot:
    """An entry of a tensor's state. It is allocated only if the step uses it.

    Attributes:
        kind: `"signed"` and `"square"` (never negative) hold a number per weight, and tell small
            formats how to spend their bits. `"scalar"` holds one number for the tensor.
        start: The first value, or the name of the option that holds it.
        steady: Whether most steps leave it as it was, so that it pays to look before writing.
    """

    kind: Literal["signed", "square", "scalar"]
    start: float | str = 0.0
    steady: bool = False


SIGNED, SQUARE, SCALAR = Slot("signed"), Slot("square"), Slot("scalar")


class State(ABC):
    """One tensor's state during one step, read and assigned by name, whatever its storage.

    Attributes:
        count: The number of weights.
        resolution: The relative spacing of stored values, or 0 at full precision.
    """

    count: Value
    resolution: float

    @abstractmethod
    def __getitem__(self, name: str) -> Value: ...

    @abstractmethod
    def __setitem__(self, name: str, value: Value) -> None: ...

    @cached_property
    def t(self) -> Value:
        """The number of this step, from 1."""
        self["step"] = t = self["step"] + 1
        return t


@dataclass(frozen=True)
class Move:
    """A rule's answer. All but `delta` matter only under a constraint.

    Attributes:
        delta: The change to the weights.
        preconditioner: An adaptive rule's inverse step size, up to a scalar.
        limit: Gives the largest Frank-Wolfe step, for each weight or, if its argument is false,
            for the tensor. Without it, the limit is 1.
        safeguards: Whether the Frank-Wolfe step bounds what is owed and searches the line.
        stride: Asks for the classic Frank-Wolfe step, which owes nothing, and gives its size from
            the length of `delta` and the distance to the vertex.
    """

    delta: Value
    preconditioner: Value | None = None
    limit: Callable[[bool], Value] | None = None
    safeguards: bool = True
    stride: Callable[[Value, Value], Value] | None = None


MoveFunction: TypeAlias = Callable[[Value, State, Options], Move]


@dataclass(frozen=True, eq=False)
class Rule:
    """A function from the gradient, state and options to a move, and the state that it may use."""

    move: MoveFunction
    slots: dict[str, Slot]
    takes_sparse: bool


def rule(*, takes_sparse: bool = False, **slots: Slot) -> Callable[[MoveFunction], Rule]:
    """Declare a rule with its state, and whether it takes sparse gradients as torch's does."""
    return lambda move: Rule(move, slots, takes_sparse)
