"""Reads a parameter group on every step, doing again only the work that a change calls for."""

import math
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from wolfling.engine.entry import Settings
from wolfling.engine.traced_step import trace_step
from wolfling.methods.base import FREE, Method
from wolfling.methods.frank_wolfe import FrankWolfe
from wolfling.methods.projected import Projected
from wolfling.methods.spec import StepSpec
from wolfling.optim.options import COMMON, SHARED, Group, factor_of
from wolfling.ranges import Range
from wolfling.rules.base import Rule
from wolfling.rules.options import Option, Pair, Static
from wolfling.sets import ConvexSet
from wolfling.sets.registry import from_text
from wolfling.sparsity.methods import identity, methods_of
from wolfling.sparsity.records import Models

_FINITE = Range(-math.inf, ends="()")
_SCHEDULED = {"lr": "initial_lr", "momentum": "max_momentum", "beta1": "max_momentum"}
"""The numbers that torch's schedulers write, each with a key that those leave in the group."""
_ROUNDING = 1e-12  # How far below 0 a hand-written schedule may end.

TensorConstants: TypeAlias = dict[Tensor, tuple[tuple[str, Hashable], ...]]
"""For some parameters, options that are compiled in beside their group's."""


class GroupReader:
    """Turns one group's options into the engine's settings.

    Attributes:
        settings: As the group was when it was last read.
        statics: The checked values of its static options.
    """

    settings: Settings

    def __init__(
        self, rule: Rule, extra: Mapping[str, Option], tensor_constants: TensorConstants
    ) -> None:
        shared = {name: option for name, (_, option) in SHARED.items()}
        options = {**COMMON, **rule.options, **shared, **extra}
        self.rule, self.statics = rule, dict[str, Any]()
        self._checks = {n: one.check for n, one in options.items() if isinstance(one, Static)}
        self._ranges = {n: one for n, one in options.items() if not isinstance(one, Static)}
        del self._ranges["lr"]
        self._get_statics, self._get_numbers = itemgetter(*self._checks), itemgetter(*self._ranges)
        self._given_statics: Any = None
        self._given_numbers: Any = None
        self._constants: Group = {}
        self._tensor_constants = tensor_constants
        self._identity: Hashable = None  # All that `settings` was made from.
        self._alone: dict[Tensor, Settings] = {}

    def refresh(self, group: Group) -> bool:
        """Take up the group's numbers, unless a change calls for `read`. Tell whether it has."""
        try:
            if self._get_statics(group) != self._given_statics:
                return False
            is_unchanged = self._get_numbers(group) == self._given_numbers
        except RuntimeError:  # A tensor of several numbers has been compared.
            return False
        if not is_unchanged:
            variables, constants = self._numbers(group)
            if constants != self._constants:
                return False
            self._store(variables, group)
        lr = group["lr"]
        is_usual = type(lr) is float and 0 <= lr < math.inf
        self.settings.values[0] = lr if is_usual else self._rate(group)
        return True

    def read(self, group: Group, find_models: Models) -> None:
        """Check every option of a serialised group, or raise `ValueError`."""
        variables, constants = self._numbers(group)
        statics: Group = {name: check(name, group[name]) for name, check in self._checks.items()}
        if (now := (*statics.items(), *constants.items(), identity(group))) != self._identity:
            constraint = statics["constraint"] and from_text(statics["constraint"])
            methods = methods_of(group, constraint, _dense_method(statics, constraint), find_models)
            self.settings = self._settings(statics, constants, ("lr", *variables), *methods)
            self._identity, self.statics, self._constants, self._alone = now, statics, constants, {}
        self._store(variables, group)
        self.settings.values[0] = self._rate(group)
        given = self._get_statics(group)
        self._given_statics = given if _is_immutable(given) else None

    def settings_alone(self, param: Tensor, group: Group) -> Settings:
        """Return the settings of one parameter as a group by itself. They share their values."""
        if not (methods := self.settings.methods):
            return self.settings
        if param not in self._alone:
            index = next(i for i, other in enumerate(group["params"]) if other is param)
            own = {0: methods[index]} if index in methods else {}
            self._alone[param] = replace(self.settings, methods=own)
        return self._alone[param]

    def _numbers(self, group: Group) -> tuple[Group, Group]:
        """Return the numbers that are variables, and those that are compiled in: 0 and None."""
        numbers: Group = {}
        for name, option in self._ranges.items():
            if isinstance(option, Pair):
                for part, value in zip(option.names, _pair(name, group[name]), strict=True):
                    numbers[part] = _number(part, value, option.allowed, group)
            elif group[name] is None and name in SHARED:
                numbers[name] = None
            else:
                numbers[name] = _number(name, group[name], option, group)
        variables = {name: value for name, value in numbers.items() if value}
        return variables, {name: value for name, value in numbers.items() if not value}

    def _store(self, variables: Group, group: Group) -> None:
        self.settings.values[1:] = array("d", variables.values())
        given = self._get_numbers(group)
        self._given_numbers = given if _is_immutable(given) else None

    def _rate(self, group: Group) -> float:
        """A schedule that overshoots may step uphill, as in torch, but not out of a set."""
        lr = _number("lr", group["lr"], COMMON["lr"], group)
        return lr if self.settings.spec.method == FREE else max(lr, 0.0)

    def _settings(
        self,
        statics: Group,
        constants: Group,
        variables: tuple[str, ...],
        method: Method,
        other_methods: Mapping[int, Method],
    ) -> Settings:
        own = {name: value for name, value in statics.items() if name not in SHARED}
        spec = StepSpec(
            self.rule,
            (*own.items(), *constants.items()),
            variables,
            statics["sensitivity"] and factor_of(statics["sensitivity"]),
            method,
            getattr(torch, statics["state_dtype"]),
        )
        trace_step(spec, torch.float32)  # This refuses what cannot be right.
        values = array("d", [0.0] * len(variables))
        return Settings(spec, values, statics["backend"], other_methods, self._tensor_constants)


def _dense_method(statics: Group, constraint: ConvexSet | None) -> Method:
    if not constraint:
        return FREE
    cls = Projected if statics["method"] == "project" else FrankWolfe
    return cls(constraint, statics["constraint"], statics["metric"] or constraint.metric)


def _number(name: str, value: Any, allowed: Any, group: Group) -> float:
    if type(value) is float and allowed.low < value < allowed.high:
        return value
    if _SCHEDULED.get(name) in group:  # A scheduler's value never stops a run or a load.
        return _FINITE.check(name, value)
    if isinstance(value, float) and -_ROUNDING < value < 0:
        value = 0.0
    return float(allowed.check(name, value))


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be two numbers, not {value!r}") from None
    return first, second


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, int | float | str)
