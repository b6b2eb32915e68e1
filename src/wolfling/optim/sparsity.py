"""`Sparsity`, and how parameter groups hold it as plain data."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from wolfling import selection
from wolfling.engine.budget import Budget
from wolfling.engine.entry import Settings
from wolfling.methods.base import Method
from wolfling.methods.sparse import Sparse, level_at
from wolfling.optim.options import Group
from wolfling.ranges import BELOW_ONE, check_choice
from wolfling.rules.options import integer
from wolfling.sets import Box, ConvexSet

STEP, EXCLUDED = "sparsity_step", "sparsity_excluded"
"""A group's keys for the steps that its budget has taken, and the places of what it excludes."""

_COUNT = integer(0, 2**53)


@dataclass(frozen=True)
class Sparsity:
    """Train a model so that an exact share of its weights is zero, with nothing to do afterwards.

    Give it to any optimizer as `sparsity=`. The optimizer keeps `z`, the dense weights that its
    moves would have reached, and the model holds only the entries of `z` that score highest. So a
    weight that was pruned too early can come back. For a move `Δ` at step `t`:

        z ← z + Δ·density^−¼ where the weight is kept, and z + Δ elsewhere
        a = |z|·(1 − ρ + ρ·(√v/mean(√v) + 0.1))
        s = a / ‖the entries of a that this tensor keeps‖
        τ = the quantile of s at 1 − (1 − level)^min(1, 2t/total_steps)
        x = z·(ρ + (1 − ρ)·(1 − (τ/s)³)^⅓) where s > τ, and 0 elsewhere

    Here `v` is the rule's second moment; without one, `a = |z|`. A tensor's rigidity
    `ρ = 1/(1 + (Σ lr/rms(z))²)` stays near 1 in fine-tuning and soon falls to 0 from scratch. At 0,
    the score is LAMP (Lee et al. 2021) and the threshold is Feather's (Glentis Georgoulakis et al.
    2023). Groups with equal `Sparsity` share one budget, and `"sparsity": None` leaves one dense.

    Args:
        level: The share of the covered weights that ends at zero. Covered are the trainable tensors
            with two or more dimensions and over `min_size` entries. Each keeps at least one entry.
        total_steps: The optimizer steps in the whole run. The level is exact from the middle on.
            At 0 it holds from the first step, to go on training a model that is already sparse.
        uniform: Hold each tensor at the level. Otherwise they share one threshold, which leaves
            small layers denser and keeps more accuracy.
        min_size: Tensors with no more entries than this stay dense.
        exclude: Parameters, layers, layer classes, names or glob patterns that stay dense too.

    Example:
        >>> model = nn.Linear(100, 100)
        >>> optimizer = wf.AdamW(model.parameters(), sparsity=wf.Sparsity(0.9, total_steps=10))
        >>> for _ in range(10):
        ...     optimizer.zero_grad()
        ...     model(torch.randn(8, 100)).square().mean().backward()
        ...     optimizer.step()
        >>> int(model.weight.count_nonzero())
        1000
    """

    level: float
    total_steps: int
    _: KW_ONLY
    uniform: bool = False
    min_size: int = selection.MIN_SIZE
    exclude: selection.Excluded = field(default=(), compare=False)

    def __post_init__(self) -> None:
        BELOW_ONE.check_field(self, "level")
        checked = {
            "total_steps": _COUNT.check("Sparsity's total_steps", self.total_steps),
            "min_size": _COUNT.check("Sparsity's min_size", self.min_size),
            "uniform": check_choice("Sparsity's uniform", self.uniform, (False, True)),
            "exclude": selection.as_parts(self.exclude),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def serialise(groups: list[Group], model: nn.Module | None) -> None:
    """Replace each group's `Sparsity` by plain data, or raise `ValueError` and change nothing."""
    pending = [group for group in groups if isinstance(group.get("sparsity"), Sparsity)]
    if not pending:
        return
    named = {
        name: param
        for number, group in enumerate(groups)
        for name, param in zip(_names(group, number), group["params"], strict=True)
    }
    changes = []
    for group in pending:
        given, fields = group["sparsity"], ("level", "total_steps", "uniform", "min_size")
        spared = selection.excluded(given.exclude, named, model) if given.exclude else set()
        text = json.dumps({name: getattr(given, name) for name in fields})
        excluded = [index for index, param in enumerate(group["params"]) if param in spared]
        changes.append({"sparsity": text, EXCLUDED: excluded, STEP: group.get(STEP, 0)})
    merged = [group | change for group, change in zip(pending, changes, strict=True)]
    for text in {change["sparsity"] for change in changes}:
        if not any(any(True for _ in covered(g)) for g in groups + merged if g["sparsity"] == text):
            raise ValueError(
                "Sparsity covers nothing: no trainable tensor that is not excluded has two or more "
                f"dimensions and over {from_text(text).min_size:,} entries. Lower its min_size."
            )
    for group, change in zip(pending, changes, strict=True):
        group.update(change)


def _names(group: Group, number: int) -> Iterable[str]:
    return group.get("param_names") or (f"<{number}, {i}>" for i in range(len(group["params"])))


@lru_cache(maxsize=256)
def from_text(text: str) -> Sparsity:
    try:
        return Sparsity(**json.loads(text))
    except TypeError:
        raise ValueError(f"{text} does not describe a Sparsity") from None


def exempt(group: Group) -> tuple[int, ...]:
    """Return the places of the tensors that a group's `Sparsity` excludes."""
    return tuple(group.get(EXCLUDED, ())) if group["sparsity"] else ()


def covered(group: Group) -> Iterable[Tensor]:
    """Yield the tensors that a group's `Sparsity` applies to."""
    least, excluded = from_text(group["sparsity"]).min_size, set(exempt(group))
    for index, param in enumerate(group["params"]):
        if param.requires_grad and index not in excluded and selection.is_covered(param, least):
            yield param


def method_of(text: str, constraint: ConvexSet | None) -> Method:
    """Return the method for a group's `Sparsity`. FWAdaBound's default box makes way for it."""
    if constraint and not (isinstance(constraint, Box) and constraint.grows):
        raise ValueError(
            f"Sparsity and constraint={type(constraint).__name__} both decide where the weights "
            "go: give a group one or the other"
        )
    return Sparse(from_text(text).min_size)


class Budgets:
    """An optimizer's budgets. Each counts its steps in its groups, where checkpoints find them."""

    def __init__(self) -> None:
        self._budgets: Mapping[str, Budget] = {}

    def begin(self, groups: list[Group], settings: list[Settings]) -> list[Budget]:
        """Return the budgets of the next step, each at that step's level."""
        sharing: dict[str, list[tuple[Group, Settings]]] = {}
        for pair in zip(groups, settings, strict=True):
            if pair[1].has_budget:
                sharing.setdefault(pair[0]["sparsity"], []).append(pair)
        self._budgets = {
            text: self._budgets.get(text) or Budget(from_text(text).uniform) for text in sharing
        }
        for text, pairs in sharing.items():
            budget, given = self._budgets[text], from_text(text)
            budget.groups = [own for _, own in pairs]
            moves = any(own.moves for own in budget.groups)
            budget.step = max(steps_taken(group) for group, _ in pairs) + moves
            budget.level = level_at(given.level, budget.step, given.total_steps)
        return list(self._budgets.values())

    def finish(self, groups: list[Group]) -> None:
        """Count the step that `begin` prepared."""
        for group in groups:
            if budget := self._budgets.get(group["sparsity"]):
                group[STEP] = budget.step


def steps_taken(group: Group) -> Any:
    return _COUNT.check(STEP, group.get(STEP, 0))
