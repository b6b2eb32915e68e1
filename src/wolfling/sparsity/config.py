"""`Sparsity`, and how parameter groups hold it as plain data."""

import json
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any, Literal

from torch import Tensor, nn

from wolfling.methods.base import Method
from wolfling.methods.sparse import Sparse, level_at
from wolfling.model import selection
from wolfling.model.channels import Channels
from wolfling.optim.options import Group
from wolfling.ranges import BELOW_ONE, check_choice
from wolfling.rules.options import integer
from wolfling.sets import Ball, Box, ConvexSet
from wolfling.sparsity import channel_removal
from wolfling.sparsity.channel_removal import REMOVED

STEP, EXCLUDED = "sparsity_step", "sparsity_excluded"
"""A group's keys for the steps that its budget has taken, and the places of what it excludes."""

_COUNT = integer(0, 2**53)


@dataclass(frozen=True)
class Sparsity:
    """Train a model so that an exact share of its weights is zero, with nothing to do afterwards.

    Give it to any optimizer as `sparsity=`. The optimizer keeps `z`, the dense weights that its
    moves would have reached, and the model holds only the entries of `z` that score highest. So a
    weight that was pruned too early can come back. For a move `Δ` at step `t`, after any
    decoupled weight decay of `z`:

        z ← z + Δ·density^−¼ where the weight is kept, and z + Δ elsewhere
        a = |z|·(1 − ρ + ρ·(√v/mean(√v) + 0.1))
        s = a / ‖the entries of a that this tensor keeps‖
        τ = the quantile of s at 1 − (1 − level)^min(1, 2t/total_steps)
        x = z·(ρ + (1 − ρ)·(1 − (τ/s)³)^⅓) where s > τ, and 0 elsewhere

    Here `v` is the rule's second moment; without one, `a = |z|`. A tensor's rigidity
    `ρ = 1/(1 + (Σ lr/rms(z))²)` stays near 1 in fine-tuning and soon falls to 0 from scratch. At 0,
    the score is LAMP (Lee et al. 2021) and the threshold is Feather's (Glentis Georgoulakis et al.
    2023). While a tenth of a tensor has never had a gradient, as in an embedding, `a = |z|` and its
    scores are multiplied by `1 + 2ρ`.

    Groups with equal `Sparsity` share one budget, and `"sparsity": None` leaves one dense.

    Args:
        level: The share of the covered weights that ends at zero. Covered are the trainable tensors
            with two or more dimensions and over `min_size` entries, unless under `weight_norm`.
            Each keeps at least one entry.
        total_steps: The optimizer steps in the whole run. The level is exact from the middle on.
            At 0 it holds from the first step, to go on training a model that is already sparse.
        by: `"weight"`, or the result of [`channels`][wolfling.channels]. Then `level` is the share
            of each group's channels, and [`shrink`][wolfling.shrink] removes them after training.
            They go for good, along a cubic, in order of `Σ v·w²` over the weights that read them;
            under a rule without `v`, in order of those weights' norm times their makers'.
        uniform: Hold each tensor at the level. Otherwise they share one threshold, which leaves
            small layers denser and keeps more accuracy.
        min_size: Tensors with no more entries than this stay dense.
        exclude: Parameters, layers, layer classes, names or glob patterns that stay dense too.

    Examples:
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
    by: Literal["weight"] | Channels = "weight"
    uniform: bool = False
    min_size: int = selection.MIN_SIZE
    exclude: selection.Excluded = field(default=(), compare=False)

    def __post_init__(self) -> None:
        BELOW_ONE.check_field(self, "level")
        if not isinstance(self.by, Channels) and self.by != "weight":
            raise ValueError(
                f"Sparsity's by must be 'weight' or wf.channels(model, example), not {self.by!r}"
            )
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
    known = named if model is None else named | dict(model.named_parameters())
    changes, texts = [], dict[int, str]()
    for group in pending:
        given = group["sparsity"]
        spared = selection.excluded(given.exclude, named, model) if given.exclude else set()
        spared |= selection.under_weight_norm(known)
        if id(given) not in texts:
            texts[id(given)] = _to_text(given, groups, known, spared)
        excluded = [index for index, param in enumerate(group["params"]) if param in spared]
        changes.append({"sparsity": texts[id(given)], EXCLUDED: excluded, STEP: group.get(STEP, 0)})
        if isinstance(given.by, Channels):
            sharers = (other for other in groups if other.get("sparsity") == texts[id(given)])
            changes[-1][REMOVED] = next(sharers, {}).get(REMOVED, "")
    merged = [group | change for group, change in zip(pending, changes, strict=True)]
    for text in {change["sparsity"] for change in changes}:
        sharers = (group for group in groups + merged if group["sparsity"] == text)
        if from_text(text).by == "weight" and not any(
            any(True for _ in covered(g)) for g in sharers
        ):
            raise ValueError(
                "Sparsity covers nothing: no trainable tensor that is neither excluded nor under "
                f"weight_norm has two or more dimensions and over {from_text(text).min_size:,} "
                "entries. Lower its min_size."
            )
    for group, change in zip(pending, changes, strict=True):
        group.update(change)


def _to_text(
    given: Sparsity, groups: list[Group], named: dict[str, Tensor], spared: set[Tensor]
) -> str:
    plain = {name: getattr(given, name) for name in ("level", "total_steps", "uniform", "min_size")}
    if not isinstance(given.by, Channels):
        return json.dumps(plain)
    others = [group for group in groups if group.get("sparsity") != given]
    for text in (group.get("sparsity") for group in others):  # A group that is added joins in.
        if isinstance(text, str) and "by" in (old := json.loads(text)) and old | plain == old:
            return text
    spared = spared | {param for group in others for param in group["params"] if param.ndim > 1}
    found = channel_removal.placed(given.by, groups, named, spared, given.min_size)
    if not found:
        raise ValueError(
            "Sparsity covers nothing: each group of channels is read by a frozen layer, touches "
            f"an excluded one, or has at most {given.min_size:,} weights (min_size).\n{given.by}"
        )
    return json.dumps(plain | {"by": found.to_dict()})


def _names(group: Group, number: int) -> Iterable[str]:
    return group.get("param_names") or (f"<{number}, {i}>" for i in range(len(group["params"])))


@lru_cache(maxsize=256)
def from_text(text: str) -> Sparsity:
    try:
        plain = json.loads(text)
        return Sparsity(
            **plain | ({"by": Channels.from_dict(plain["by"])} if "by" in plain else {})
        )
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


def method_of(text: str, constraint: ConvexSet | None) -> Method | None:
    """Return the method for a group's `Sparsity`. FWAdaBound's default box makes way for it.

    Channels need no method, as they are zeroed after the step. That keeps a weight in its ball.
    """
    if from_text(text).by != "weight" and isinstance(constraint, Ball | Box | None):
        return None
    if constraint and not (isinstance(constraint, Box) and constraint.grows):
        raise ValueError(
            f"Sparsity and constraint={type(constraint).__name__} both decide where the weights "
            "go: give a group one or the other"
        )
    return Sparse(from_text(text).min_size)


def level_reached(group: Group) -> float:
    """Return the level to which a group's ramp has risen."""
    given, step = from_text(group["sparsity"]), steps_taken(group)
    if given.by == "weight":
        return level_at(given.level, step, given.total_steps)
    return given.level * channel_removal.share_at(step, given.total_steps)


def check_progress(group: Group) -> None:
    """Refuse a loaded group whose record of its `Sparsity`'s progress is malformed."""
    steps_taken(group)
    if isinstance(text := group["sparsity"], str) and isinstance(
        by := from_text(text).by, Channels
    ):
        channel_removal.removed_in(group, by)


def steps_taken(group: Group) -> Any:
    return _COUNT.check(STEP, group.get(STEP, 0))
