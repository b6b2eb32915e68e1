"""The running statistics of a compressed model, which are the dense one's until renewed."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from wolfling.compress.guessing import guess_example
from wolfling.model.batch_norm import inputs_to_norms, norms, recompute


def settle_statistics(original: nn.Module, changed: nn.Module, data: Iterable[Any] | None) -> None:
    """Recompute the running statistics of `changed` on the data, or check that they still hold."""
    if not norms(changed):
        return
    if data is not None:
        recompute(changed, data)
    elif stale := _first_stale(original, changed):
        raise ValueError(
            f"Compression may change what {stale} receives, and stale running statistics spoil "
            "a model. Pass data=, some batches of training data, to recompute them."
        )


def _first_stale(original: nn.Module, changed: nn.Module) -> str | None:
    """Name a layer with statistics whose input is not known to be what it was."""
    before, after = (dict(model.named_parameters()) for model in (original, changed))
    if before.keys() == after.keys() and all(torch.equal(p, after[n]) for n, p in before.items()):
        return None
    example = guess_example(original)
    old, new = (inputs_to_norms(model, example) for model in (original, changed))
    for name, layer in norms(changed).items():
        if any(p.ndim > 1 for p in layer.parameters()):  # It may normalise its own products.
            return name
        if not old.get(name) or not all(map(torch.equal, old[name], new.get(name, ()))):
            return name
    return None
