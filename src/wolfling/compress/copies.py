"""The copy that compression works on, and its BatchNorm statistics."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def working_copy(model: nn.Module, names: Iterable[str]) -> nn.Module:
    """Copy a model, with its ties, after checking that the named weights are finite."""
    for name in names:
        if not torch.stack(model.get_parameter(name).detach().aminmax()).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite entries, so it cannot be compressed.")
    return copy.deepcopy(model)


@torch.no_grad()
def recompute_batch_norm(model: nn.Module, data: Iterable[Any]) -> None:
    """Replace each BatchNorm layer's running statistics by their means over the batches.

    Unlike `torch.optim.swa_utils.update_bn`, this keeps dropout off, as it is at inference,
    and a layer that no batch reaches keeps its statistics.

    Args:
        data: Batches. Each is the input, a sequence that starts with it, or keyword arguments.
    """
    layers = (layer for layer in model.modules() if isinstance(layer, _BatchNorm))
    momenta = {layer: layer.momentum for layer in layers if layer.track_running_stats}
    if not momenta:
        return
    if isinstance(data, torch.Tensor):
        raise TypeError("data must be batches, such as a DataLoader or inputs.split(100).")
    modes = {layer: layer.training for layer in model.modules()}
    device = next(model.parameters()).device
    model.eval()
    for layer in momenta:
        layer.train()
        layer.momentum = None  # A plain mean, in which the first batch replaces the old value.
        layer.get_buffer("num_batches_tracked").zero_()
    count = 0
    for batch in data:
        if isinstance(batch, Mapping):
            model(**{key: _to(device, value) for key, value in batch.items()})
        else:
            model(_to(device, batch[0] if isinstance(batch, list | tuple) else batch))
        count += 1
    if not count:
        raise ValueError("data holds no batches, so BatchNorm statistics cannot be recomputed.")
    for layer, momentum in momenta.items():
        layer.momentum = momentum
    for module, training in modes.items():
        module.training = training


def _to(device: torch.device, value: Any) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
