"""A group's options: their ranges, their plain form in `param_groups`, and the recipe they make."""

import difflib
import json
from dataclasses import asdict
from operator import itemgetter
from typing import Any, Literal, TypeAlias, TypedDict

import torch

from wolfling.engine.program import trace
from wolfling.engine.recipe import Recipe
from wolfling.engine.update import update
from wolfling.ranges import BELOW_ONE, NON_NEGATIVE, POSITIVE, UNIT, Range, check_choice
from wolfling.rules.base import Rule
from wolfling.rules.sensitivity import GradientSensitive
from wolfling.sets import ConvexSet
from wolfling.sets.registry import from_text, to_text

Group: TypeAlias = dict[str, Any]
Rate: TypeAlias = float | torch.Tensor
Betas: TypeAlias = tuple[Rate, Rate]


class EngineOptions(TypedDict, total=False):
    """The keywords that every optimizer takes, in its constructor or in a group.

    Attributes:
        constraint: The set that each tensor is kept in.
        method: How: by a `"frank-wolfe"` step, the default, or by `"project"`.
        metric: `"adaptive"` measures the constrained step with the rule's preconditioner, and
            `"euclidean"` without it. By default the set chooses.
        state_dtype: `torch.bfloat16` or `torch.int8` for small state. The default,
            `torch.float32`, means full precision, which for float64 weights is float64.
        backend: `"auto"` fuses wherever it can on the CPU. `"triton"` fuses on CUDA too, with
            kernels that have yet to run on a real GPU. `"torch"` forces plain torch operations.
    """

    constraint: ConvexSet | None
    method: Literal["frank-wolfe", "project"]
    metric: Literal["adaptive", "euclidean"] | None
    state_dtype: torch.dtype
    backend: Literal["auto", "torch", "triton"]


class SharedOptions(EngineOptions, total=False):
    """`EngineOptions`, and the factor for the optimizers that do not have it built in.

    Attributes:
        sensitivity: Scale each move by the gradient-sensitive factor.
    """

    sensitivity: GradientSensitive | None


SHARED_DEFAULTS = {
    "sensitivity": None,
    "constraint": None,
    "method": "frank-wolfe",
    "metric": None,
    "state_dtype": "float32",
    "backend": "auto",
}
RANGES = {
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum", "alpha"), NON_NEGATIVE),
    **dict.fromkeys(("lr_decay", "initial_accumulator_value", "momentum_decay"), NON_NEGATIVE),
    **dict.fromkeys(("final_lr", "gamma", "base_lr", "gain", "k2"), POSITIVE),
    **dict.fromkeys(("dampening", "rho", "beta1_decay", "k1"), UNIT),
    **dict.fromkeys(("beta1", "beta2"), BELOW_ONE),
}
_CHOICES = {
    "method": ("frank-wolfe", "project"),
    "metric": (None, "adaptive", "euclidean"),
    "state_dtype": ("float32", "bfloat16", "int8"),
    "backend": ("auto", "torch", "triton"),
    "rescale": ("gradient", None),
}
_IGNORED = ("foreach", "fused")
_REFUSED = ("capturable", "differentiable")


def make_plain(group: Group) -> None:
    """Replace objects by text, so that `group` can be saved without pickle."""
    if isinstance(constraint := group.get("constraint"), ConvexSet):
        group["constraint"] = to_text(constraint)
    if isinstance(factor := group.get("sensitivity"), GradientSensitive):
        group["sensitivity"] = json.dumps(asdict(factor))
    if isinstance(dtype := group.get("state_dtype"), torch.dtype):
        group["state_dtype"] = str(dtype).removeprefix("torch.")


def factor_of(text: str) -> GradientSensitive:
    return GradientSensitive(**json.loads(text))


def check_spelling(group: Group, known: list[str]) -> None:
    """Refuse a key that is almost an option. Any other belongs to a scheduler or the user."""
    for key in group.keys() - {*known, "params"}:
        near = [name for name in known if abs(len(name) - len(str(key))) <= 2]
        for meant in difflib.get_close_matches(str(key).lower(), near, n=1, cutoff=0.8):
            raise ValueError(
                f"unknown option {key!r} in a parameter group: did you mean {meant!r}?"
            )


class Reader:
    """Reads a group on every step, doing again only the work that a change calls for."""

    def __init__(self, rule: Rule, options: list[str], ranges: dict[str, Range]) -> None:
        self.rule, self.ranges = rule, RANGES | ranges
        numeric = [name for name in options if name in self.ranges]
        self.has_betas = "betas" in options
        self.names = numeric + ["beta1", "beta2"] * self.has_betas
        self.flags = [name for name in options if name not in (*numeric, "betas", *_IGNORED)]
        self.get_numbers, self.get_flags = itemgetter(*numeric), itemgetter(*self.flags)
        self.numbers: list[float] = []
        self.shape: tuple[Any, ...] = ()

    def read(self, group: Group) -> tuple[Recipe, list[float]]:
        """Return the group's recipe and the values of its variables, or raise `ValueError`."""
        given = self.get_numbers(group)
        if self.has_betas:
            given += _pair(group["betas"])
        try:
            unchanged = (
                list(map(float, given)) == self.numbers and self.get_flags(group) == self.shape[0]
            )
        except (TypeError, ValueError, RuntimeError):
            unchanged = False
        if not unchanged:
            self._update(group, given)
        return self.recipe, self.values

    def _update(self, group: Group, given: tuple[Any, ...]) -> None:
        numbers = {n: self.ranges[n].check(n, v) for n, v in zip(self.names, given, strict=True)}
        zeros = [name for name, number in numbers.items() if not number and name != "lr"]
        if (self.get_flags(group), zeros) != self.shape:
            make_plain(group)
            self.recipe = self._recipe(group, zeros)
            self.shape = (self.get_flags(group), zeros)
        self.numbers = list(numbers.values())
        self.values = [numbers[name] for name in self.recipe.variables]

    def _recipe(self, group: Group, zeros: list[str]) -> Recipe:
        constraint, factor = group["constraint"], group["sensitivity"]
        for name, example in (("constraint", "Box()"), ("sensitivity", "GradientSensitive()")):
            if group[name] is not None and not str(group[name]).startswith('{"'):
                raise ValueError(f"{name} must be None or like wf.{example}, not {group[name]!r}")
        flags = {
            name: check_choice(name, group[name], _CHOICES.get(name, (False, True)))
            for name in self.flags
            if name not in ("constraint", "sensitivity")
        }
        for name in _REFUSED:
            if flags.pop(name, False):
                raise ValueError(f"{name}=True is not supported: use torch.optim for it")
        if flags.get("nesterov") and ("momentum" in zeros or "dampening" not in zeros):
            raise ValueError("nesterov=True needs a momentum above 0 and a dampening of 0")
        state_dtype = flags.pop("state_dtype")
        recipe = Recipe(
            rule=self.rule,
            method=flags.pop("method"),
            metric=flags.pop("metric"),
            backend=flags.pop("backend"),
            constants=(*flags.items(), *((name, 0.0) for name in zeros)),
            variables=tuple(name for name in self.names if name not in zeros),
            sensitivity=factor and factor_of(factor),
            constraint=constraint and from_text(constraint),
            state_dtype=None if state_dtype == "float32" else getattr(torch, state_dtype),
        )
        trace(update, recipe, torch.float32)  # This refuses the combinations that cannot be right.
        return recipe


def _pair(betas: Any) -> tuple[Any, Any]:
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers in [0, 1), not {betas!r}") from None
    return beta1, beta2
