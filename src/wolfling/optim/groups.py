"""Follows an optimizer's parameter groups, and keeps the engine's settings for each."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from wolfling.engine.entry import Settings
from wolfling.methods.spec import StepSpec
from wolfling.optim import lookup, options, wrappers
from wolfling.optim.options import Group
from wolfling.optim.reader import GroupReader, TensorConstants
from wolfling.rules.base import Rule
from wolfling.rules.options import Option
from wolfling.sparsity import records


class RuleOwner(Protocol):
    """What is needed here of an optimizer's class."""

    rule: ClassVar[Rule]
    torch_options: ClassVar[Mapping[str, Option]]
    param_groups: list[Group]

    def __init__(self, params: Any) -> None: ...

    @classmethod
    def _complete(cls, group: Group) -> None: ...


CLASSES: dict[str, type[RuleOwner]] = {}
"""Every optimizer class, by the name under which a group can ask for its rule."""


class Groups:
    """What an optimizer knows of its groups. They are passed in, as a load replaces them.

    Attributes:
        model: Gives the model, if the optimizer was told of it and it is still alive.
        shapes: Each group's shapes as they were first given.
        checks: What each group must pass beside its options' own checks.
        tensor_constants: For some parameters, options that are compiled in beside their group's.
        has_sparsity: Whether any group has a `Sparsity`.
    """

    def __init__(self, cls: type[RuleOwner]) -> None:
        self.cls = cls
        self.model: Callable[[], nn.Module | None] = lambda: None
        self.shapes: list[list[torch.Size]] = []
        self.checks: list[Callable[[Group], None]] = []
        self.tensor_constants: TensorConstants = {}
        self.forget()

    def forget(self) -> None:
        self._readers: list[GroupReader] = []
        self._settings: list[Settings] = []
        self.has_sparsity = False

    def read(self, groups: list[Group], defaults: Group) -> list[Settings]:
        """Return every group's settings as they now are, or raise `ValueError`."""
        readers = self._readers
        is_complete = len(readers) == len(self._settings) == len(groups)
        if not (is_complete and all(map(GroupReader.refresh, readers, groups))):
            self._read_afresh(groups, defaults)
        return self._settings

    def _read_afresh(self, groups: list[Group], defaults: Group) -> None:
        self._settings = []  # Until all is in order.
        self.serialise(groups, defaults)
        find_models = cache(partial(self._models, groups))
        del self._readers[len(groups) :]
        for index, group in enumerate(groups):
            reader = self._readers[index] if index < len(self._readers) else None
            # An equal Sparsity may exclude other tensors, which `refresh` does not see.
            if reader and not group["sparsity"] and reader.refresh(group):
                continue
            if reader is None or reader.statics["rule"] != group["rule"]:
                reader = self._new_reader(group)
            reader.read(group, find_models)
            self._readers[index : index + 1] = [reader]
        self._settings = [reader.settings for reader in self._readers]
        self.has_sparsity = any(map(records.has_level, groups))

    def read_one(self, index: int, param: Tensor, groups: list[Group], defaults: Group) -> Settings:
        """Return the settings for stepping one parameter of a group by itself."""
        if not (index < len(self._settings) and self._readers[index].refresh(groups[index])):
            self.read(groups, defaults)
        return self._readers[index].settings_alone(param, groups[index])

    def spec_of(self, group: Group) -> StepSpec:
        """Return what a serialised group's step computes, or raise `ValueError`."""
        self._check(group)
        reader = self._new_reader(group)
        reader.read(group, find_models=list)  # The layers bear only on single tensors.
        return reader.settings.spec

    def _new_reader(self, group: Group) -> GroupReader:
        return GroupReader(self.owner(group).rule, self.cls.torch_options, self.tensor_constants)

    def _models(self, groups: list[Group]) -> list[nn.Module]:
        params = (param for group in groups for param in group["params"])
        return lookup.models_of(params, self.model())

    def serialise(self, groups: list[Group], defaults: Group) -> None:
        """Replace the objects in the groups by plain data."""
        for index, group in enumerate(groups):
            known = self._readers[index].statics if index < len(self._readers) else {}
            if group["rule"] != known.get("rule"):
                self.adopt_rule(group, defaults)
            options.serialise(group, known.get("constraint"))
            self._check(group)
        records.serialise(groups, partial(self._models, groups))

    def check_tensors(self, groups: list[Group]) -> None:
        for group, settings, shapes in zip(groups, self._settings, self.shapes, strict=False):
            wrappers.check_unflattened(group, settings, shapes)

    def names(self, groups: list[Group]) -> dict[Tensor, str]:
        """Return each parameter's name if that is known, and otherwise its position."""
        model, found = self.model(), {}
        named = {} if model is None else {p: name for name, p in model.named_parameters()}
        for number, group in enumerate(groups):
            given = group.get("param_names")
            for index, param in enumerate(group["params"]):
                position = f"parameter {index} of group {number}"
                found[param] = given[index] if given else named.get(param, position)
        return found

    def _check(self, group: Group) -> None:
        for check in self.checks:
            check(group)

    def owner(self, group: Group) -> type[RuleOwner]:
        """Return the class whose rule steps a group."""
        if (named := group.get("rule")) is None:
            return self.cls
        owner = CLASSES.get(getattr(named, "__name__", str(named)))
        if not (owner and hasattr(owner, "rule") and named in (owner, owner.__name__)):
            raise ValueError(f"rule must be a class such as wf.AdamW, or its name, not {named!r}")
        return owner

    def adopt_rule(self, group: Group, defaults: Mapping[str, object]) -> None:
        """Give a group that names a rule the options that it lacks, from the rule's class."""
        if group.get("rule") is None:
            return
        owner, inherited = self.owner(group), {**defaults, **group}
        built_in = (name for name in ("constraint", "sensitivity") if not inherited[name])
        if missing := [name for name in (*owner.rule.options, *built_in) if name not in group]:
            names = [*owner.rule.options.keys() & group.keys(), "lr", "constraint"]
            given = {name: inherited[name] for name in names if inherited[name] is not None}
            (own,) = owner([{"params": [], **given}]).param_groups
            group.update({name: own[name] for name in missing})
        group["rule"] = owner.__name__
