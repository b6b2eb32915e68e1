"""Which weights can be split in two: those that only a plain layer's own call uses.

A weight that other code reads would be multiplied out in each call, and exported at full size.
Code that tests a layer's class would take another branch.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

from torch import Tensor, nn

from wolfling.compress.layers import has_halves
from wolfling.model.code import Lookup, lookups_in_forward
from wolfling.model.copies import working_copy
from wolfling.model.examples import Example, call, probing
from wolfling.model.layers import Kind, kind_of, stock_class
from wolfling.model.observing import observe

_WAYS_TO_ALL_LAYERS = {"children", "modules", "named_children", "named_modules"}
_DESCRIPTIONS = {"device", "dtype", "ndim", "shape", "size"}


def splittable(model: nn.Module, example: Example | None) -> set[Tensor]:
    """Return the weights of which every holder can become two layers.

    Without an example, a weight counts as borrowed if code around its layer may name it.
    """
    kept = set(_inspected_layers(model, also_weights=example is None))
    if example is not None:
        kept.update(_lenders(model, example))
    for layer in model.modules():
        if kind_of(layer) is Kind.ATTENTION:  # It never calls its output projection.
            kept.update(layer.children())
    can_split: dict[Tensor, bool] = {}
    for layer in model.modules():
        is_free = layer not in kept and has_halves(layer)
        for name, weight in layer.named_parameters(recurse=False, remove_duplicate=False):
            can_split[weight] = can_split.get(weight, True) and is_free and name == "weight"
    return {weight for weight in can_split if can_split[weight]}


def _inspected_layers(model: nn.Module, also_weights: bool) -> Iterator[nn.Module]:
    """Yield the layers whose class, or weight, a `forward` around them may look at."""
    for parent in model.modules():
        lookups = set() if stock_class(parent) else lookups_in_forward(parent)
        names = set(chain(*lookups))
        holders = set(_holders_of_weights(lookups)) if also_weights else set()
        for path, layer in parent.named_modules(remove_duplicate=False) if names else ():
            steps = path.split(".")
            is_named = all(step.isdigit() or step in names for step in steps)
            if not path or not (is_named or names & _WAYS_TO_ALL_LAYERS):
                continue
            if type(layer).__name__ in names or holders & {steps[-1], None}:
                yield layer


def _holders_of_weights(lookups: Iterable[Lookup]) -> Iterator[str | None]:
    """Yield `head` for `self.head.weight`, and None for a weight of a layer without a name."""
    for lookup in lookups:
        if "weight" in lookup and _DESCRIPTIONS.isdisjoint(lookup):
            position = lookup.index("weight")
            yield lookup[position - 1] if position else None


def _lenders(model: nn.Module, example: Example) -> Iterator[nn.Module]:
    """Yield the layers whose weight other code computes with, on this example."""
    duplicate = working_copy(model)
    with probing(duplicate):
        usage = observe(duplicate, lambda: call(duplicate, example))
    for layer, twin in zip(model.modules(), duplicate.modules(), strict=True):
        if any(tensor.ndim > 1 for tensor in usage[twin].lent):
            yield layer
