"""Puts the moving average of the weights in a model for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from wolfling.model import batch_norm

if TYPE_CHECKING:
    from wolfling.optim.base import Optimizer


@contextmanager
def averaged(
    optimizer: "Optimizer", model: nn.Module, data: Iterable[Any] | None
) -> Iterator[nn.Module]:
    """See `Optimizer.averaged`."""
    groups = [group for group in optimizer.param_groups if group["ema"] is not None]
    if not groups:
        raise ValueError("this optimizer keeps no average: build it with ema=0.999 or the like")
    if optimizer._is_averaged:
        raise RuntimeError("the model already holds the averaged weights")
    sparse = {param: bool(group["sparsity"]) for group in groups for param in group["params"]}
    if sparse.keys().isdisjoint(model.parameters()):
        raise ValueError("this model has none of the parameters that the optimizer averages")
    norms = batch_norm.norms(model)
    if norms and data is None:
        raise ValueError(
            f"{next(iter(norms))} has running statistics, which the averaged weights do not "
            "share: pass data=, some batches of training data, to recompute them"
        )
    averages = {
        param: state["average"]
        for param in sparse
        if (state := optimizer.state.get(param, {})).get("average_mass")
    }
    changed: list[Tensor] = [*averages, *(b for norm in norms.values() for b in norm.buffers())]
    backups = [tensor.detach().clone() for tensor in changed]
    optimizer._is_averaged = True
    try:
        with torch.no_grad():
            for param, average in averages.items():
                param.copy_(average * (param != 0) if sparse[param] else average)
        if norms and data is not None:
            batch_norm.recompute(model, data)
        yield model
    finally:
        optimizer._is_averaged = False
        with torch.no_grad():
            for tensor, backup in zip(changed, backups, strict=True):
                tensor.copy_(backup)
