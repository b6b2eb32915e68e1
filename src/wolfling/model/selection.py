"""Which tensors are made sparse or low-rank: the large matrices that `exclude=` does not name."""

import difflib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import Tensor, nn

MIN_SIZE = 1024

Part = str | type[nn.Module] | nn.Module | Tensor
Excluded = Part | Iterable[Part]


def is_covered(weight: Tensor, min_size: int = MIN_SIZE) -> bool:
    """Tell whether a tensor is a real matrix or kernel with more than `min_size` entries."""
    return weight.is_floating_point() and weight.ndim >= 2 and weight.numel() > min_size


def as_parts(exclude: Excluded) -> tuple[Part, ...]:
    """Return the entries of an `exclude=` argument, which may be a single one."""
    parts = (exclude,) if isinstance(exclude, str | type | nn.Module | Tensor) else exclude
    if not isinstance(parts, Iterable):
        parts = (parts,)
    parts = tuple(parts)
    for part in parts:
        is_class = isinstance(part, type) and issubclass(part, nn.Module)
        if not is_class and not isinstance(part, str | nn.Module | Tensor):
            raise TypeError(
                "exclude takes names, glob patterns, layer classes, layers and parameters, "
                f"not {part!r}."
            )
    return parts


def excluded(
    exclude: Excluded, named: Mapping[str, Tensor] | None = None, model: nn.Module | None = None
) -> set[Tensor]:
    """Return the parameters that `exclude` picks out.

    Args:
        exclude: Parameters, layers, layer classes, or names. A name is that of a parameter or of
            a layer around it, and may be a glob pattern such as `"*.attention"`.
        named: The parameters to choose among, by name. It is needed only without `model`.
        model: The model, without which a layer class cannot be matched.

    Raises:
        ValueError: An entry matches nothing.
    """
    layers = dict(model.named_modules(remove_duplicate=False)) if model is not None else {}
    named = {
        **(dict(model.named_parameters(remove_duplicate=False)) if model is not None else {}),
        **(named or {}),
    }
    own = set(named.values())
    spared: set[Tensor] = set()
    for part in as_parts(exclude):
        found: list[nn.Module | Tensor]
        if isinstance(part, str):
            found = [weight for name, weight in named.items() if _matches(name, part)]
            found += [layer for name, layer in layers.items() if name and _matches(name, part)]
        elif isinstance(part, type):
            found = [layer for layer in layers.values() if isinstance(layer, part)]
        elif isinstance(part, Tensor):
            found = [part] if part in own else []
        else:
            is_own = part in layers.values() or not own.isdisjoint(part.parameters())
            found = [part] if is_own else []
        if not found:
            raise ValueError(_no_match(part, [*named, *layers], model))
        for match in found:
            spared.update([match] if isinstance(match, Tensor) else match.parameters())
    return spared & own


def _matches(name: str, pattern: str) -> bool:
    """Tell whether a pattern fits a dotted name, or the name of a layer that holds it."""
    paths = accumulate(name.split("."), "{}.{}".format)
    return any(path == pattern or fnmatchcase(path, pattern) for path in paths)


def _no_match(part: Part, names: list[str], model: nn.Module | None) -> str:
    if isinstance(part, str):
        close = difflib.get_close_matches(part, names, 1)
        hint = f"Did you mean {close[0]!r}?" if close else "Use the names of named_parameters()."
        return f"exclude holds {part!r}, which matches no parameter or layer. {hint}"
    if not isinstance(part, type):
        return (
            "exclude takes this model's own layers and parameters, but holds another "
            f"{type(part).__name__}."
        )
    if model is None:
        return (
            f"exclude holds the class {part.__name__}, but parameters alone do not tell their "
            f"layers. Pass [m for m in model.modules() if isinstance(m, {part.__name__})]."
        )
    return f"exclude holds the class {part.__name__}, but the model has no such layer."
