"""Follows an optimizer's parameter groups, and keeps the engine's settings for each."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from wolfling.engine.entry import Settings
from wolfling.optim import options, wrappers
from wolfling.optim.options import Group
from wolfling.optim.reader import Reader
from wolfling.sparsity import config as sparsity

if TYPE_CHECKING:
    from wolfling.optim.base import Optimizer

CLASSES: dict[str, type["Optimizer"]] = {}
"""Every optimizer class, by the name under which a group can ask for its rule."""


class Groups:
    """What an optimizer knows of its groups. They are passed in, as a load replaces them.

    Attributes:
        model: Gives the model, if the optimizer was told of it and it is still alive.
        shapes: Each group's shapes as they were first given.
        checks: What each group must pass beside its options' own checks.
        has_budgets: Whether any group has a `Sparsity`.
    """

    def __init__(self, cls: type["Optimizer"]) -> None:
        self.cls = cls
        self.model: Callable[[], nn.Module | None] = lambda: None
        self.shapes: list[list[torch.Size]] = []
        self.checks: list[Callable[[Group], None]] = []
        self.forget()

    def forget(self) -> None:
        self._readers: list[Reader] = []
        self._settings: list[Settings] = []
        self.has_budgets = False

    def read(self, groups: list[Group], defaults: Group) -> list[Settings]:
        """Return every group's settings as they now are, or raise `ValueError`."""
        readers = self._readers
        is_whole = len(readers) == len(self._settings) == len(groups)
        if not (is_whole and all(map(Reader.refresh, readers, groups))):
            self._settings = []
            self.serialise(groups, defaults)
            del readers[len(groups) :]
            for index, group in enumerate(groups):
                known = readers[index] if index < len(readers) else None
                # An equal Sparsity may exclude other tensors, which `refresh` does not see.
                if group["sparsity"] or not (known and known.refresh(group)):
                    is_same = known and known.statics["rule"] == group["rule"]
                    readers[index : index + 1] = [self.checked(group, known if is_same else None)]
            self._settings = [reader.settings for reader in readers]
            self.has_budgets = any(settings.has_budget for settings in self._settings)
        return self._settings

    def read_one(self, index: int, groups: list[Group], defaults: Group) -> Settings:
        if index < len(self._settings) and self._readers[index].refresh(groups[index]):
            return self._settings[index]
        return self.read(groups, defaults)[index]

    def checked(self, group: Group, reader: Reader | None = None) -> Reader:
        """Read a group that is serialised, or raise `ValueError`."""
        self._check(group)
        reader = reader or Reader(self.owner(group).rule, self.cls.torch_options)
        reader.read(group)
        return reader

    def serialise(self, groups: list[Group], defaults: Group) -> None:
        """Replace the objects in the groups by plain data."""
        for index, group in enumerate(groups):
            known = self._readers[index].statics if index < len(self._readers) else {}
            if group["rule"] != known.get("rule"):
                self.adopt_rule(group, defaults)
            options.serialise(group, known.get("constraint"))
            self._check(group)
        sparsity.serialise(groups, self.model())

    def check_tensors(self, groups: list[Group]) -> None:
        for group, settings, shapes in zip(groups, self._settings, self.shapes, strict=False):
            wrappers.check_unflattened(group, settings, shapes)

    def names(self, groups: list[Group]) -> dict[torch.Tensor, str]:
        """Return each parameter's name if that is known, and otherwise its position."""
        model, found = self.model(), {}
        named = {} if model is None else {p: name for name, p in model.named_parameters()}
        for number, group in enumerate(groups):
            given = group.get("param_names")
            for index, param in enumerate(group["params"]):
                place = f"parameter {index} of group {number}"
                found[param] = given[index] if given else named.get(param, place)
        return found

    def _check(self, group: Group) -> None:
        for check in self.checks:
            check(group)

    def owner(self, group: Group) -> type["Optimizer"]:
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
