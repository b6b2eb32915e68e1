"""Puts the moving average of the weights in a model for a while."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.model import batch_norm


class Swap:
    """Exchanges an optimizer's weights for their average, and back.

    Attributes:
        is_active: Whether the model holds the average now.
    """

    def __init__(self) -> None:
        self.is_active = False

    @contextmanager
    def averaged(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, data: Iterable[Any] | None
    ) -> Iterator[nn.Module]:
        """See `Optimizer.averaged`."""
        if self.is_active:
            raise RuntimeError("the model already holds the averaged weights")
        _drop_copies_of_weights(model)
        averages = _averages(optimizer, model)
        norms = batch_norm.norms(model, frozen=False)
        if norms and data is None:
            raise ValueError(
                f"{next(iter(norms))} has running statistics, which the averaged weights do not "
                "share: pass data=, some batches of training data, to recompute them"
            )
        changed = [*averages, *(buffer for norm in norms.values() for buffer in norm.buffers())]
        backups = [tensor.detach().clone() for tensor in changed]
        self.is_active = True
        try:
            with torch.no_grad():
                for param, (average, is_sparse) in averages.items():
                    param.copy_(average * (param != 0) if is_sparse else average)
            if norms and data is not None:
                batch_norm.recompute(model, data)
            yield model
        finally:
            self.is_active = False
            _drop_copies_of_weights(model)
            with torch.no_grad():
                for tensor, backup in zip(changed, backups, strict=True):
                    tensor.copy_(backup)


def _averages(
    optimizer: torch.optim.Optimizer, model: nn.Module
) -> dict[Tensor, tuple[Tensor, bool]]:
    """Return the average of each parameter that has one, and whether it must keep its zeros."""
    groups = [group for group in optimizer.param_groups if group["ema"] is not None]
    if not groups:
        raise ValueError("this optimizer keeps no average: build it with ema=0.999 or the like")
    is_sparse = {param: bool(group["sparsity"]) for group in groups for param in group["params"]}
    if is_sparse.keys().isdisjoint(model.parameters()):
        raise ValueError("this model has none of the parameters that the optimizer averages")
    return {
        param: (state["average"], is_sparse[param])
        for param in is_sparse
        if (state := optimizer.state.get(param, {})).get("average_mass")
    }


def _drop_copies_of_weights(model: nn.Module) -> None:
    """Make the next forward pass read the parameters themselves.

    Autocast keeps its cast weights until its block ends. FSDP2 keeps the weights that it has
    gathered until a backward pass, which an evaluation does not have.
    """
    torch.clear_autocast_cache()
    if fsdp := sys.modules.get("torch.distributed.fsdp"):  # Until it is imported, there is none.
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
