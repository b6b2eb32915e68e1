"""What a rule is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NoReturn, TypeAlias

from wolfling.ops import TraceError, Value
from wolfling.rules.options import Option
from wolfling.rules.state import SCALAR, SIGNED, SQUARE, Slot, State

__all__ = ["SCALAR", "SIGNED", "SQUARE", "Move", "Options", "Rule", "Slot", "State", "rule"]


class Options(SimpleNamespace):
    """A group's options by name. A rule may branch on a static one, and on whether one is zero."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise TraceError(f"the option {name!r}", "declare it in the rule's options")


@dataclass(frozen=True)
class Move:
    """A rule's answer. All but `delta` matter only under a constraint.

    Attributes:
        delta: The change to the weights.
        preconditioner: An adaptive rule's inverse step size, up to a scalar.
        limit: The largest Frank-Wolfe step, as `State.step_sizes` asks. Without it, that is 1.
        safeguards: Whether the Frank-Wolfe step bounds what is owed and searches the line.
        step_size: Asks for the classic Frank-Wolfe step, which owes nothing, and gives its size
            from the length of `delta` and the distance to the vertex.
    """

    delta: Value
    preconditioner: Value | None = None
    limit: Value | None = None
    safeguards: bool = True
    step_size: Callable[[Value, Value], Value] | None = None


MoveFunction: TypeAlias = Callable[[Value, State, Options], Move]


@dataclass(frozen=True, eq=False)
class Rule:
    """A function from the gradient, state and options to a move. `rule` describes the fields."""

    move: MoveFunction
    state: Mapping[str, Slot]
    options: Mapping[str, Option]
    takes_sparse: bool
    decouples_decay: bool
    second_moment: str | None
    for_vectors: "Rule | None"


def rule(
    *,
    state: Mapping[str, Slot] | None = None,
    options: Mapping[str, Option] | None = None,
    takes_sparse: bool = False,
    decouples_decay: bool = False,
    second_moment: str | None = None,
    for_vectors: Rule | None = None,
) -> Callable[[MoveFunction], Rule]:
    """Declare a rule.

    Args:
        state: The slots that it may use.
        options: Its options, beyond `lr`, `weight_decay` and `maximize`, which all rules have.
        takes_sparse: Whether it takes sparse gradients, as its counterpart in torch does.
        decouples_decay: Whether weight decay always joins the move, not the gradient. A rule
            that leaves the choice to its user has the option `decoupled_weight_decay`.
        second_moment: The slot in which it accumulates squared gradients, if it does.
        for_vectors: A rule with the same options that steps tensors of under two dimensions.
    """
    flags = takes_sparse, decouples_decay, second_moment, for_vectors
    return lambda move: Rule(move, state or {}, options or {}, *flags)
