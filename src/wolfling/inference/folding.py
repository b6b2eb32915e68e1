"""Folds BatchNorm into the layer before it."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.node import map_aggregate

from wolfling.inference.layers import FoldedNorm
from wolfling.inference.observation import Usage, observe
from wolfling.inference.surgery import Surgery
from wolfling.probing.examples import Example, call

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


def fold_norms(model: nn.Module, example: Example, usage: Mapping[nn.Module, Usage]) -> None:
    """Fold each norm that reads all of one layer's outputs, alone, and nothing else.

    Some models skip a norm on a batch of one, so that must hold for another batch size too.
    """
    pairs = {layer: norm for layer in usage if (norm := _only_reader(layer, usage))}
    other: Mapping[nn.Module, Usage] = {}
    if pairs:
        with contextlib.suppress(Exception):  # The model may not take that batch at all.
            other = observe(model, partial(call, model, _with_other_batch_size(example)))
    for layer, norm in pairs.items():
        agrees = _only_reader(layer, other) is norm if layer in other else norm not in other
        if agrees:
            _fold(layer, norm)


def _with_other_batch_size(example: Any) -> Any:
    def resize(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or not x.dim():
            return x
        return x[:1] if len(x) > 1 else torch.cat([x, x])

    return map_aggregate(dict(example) if isinstance(example, Mapping) else example, resize)


def _only_reader(layer: Any, usage: Mapping[nn.Module, Usage]) -> nn.Module | None:
    used = usage[layer]
    if used.exposed or not isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
        return None
    readers = {reader for output in used.outputs for reader in output.readers}
    norm: Any = readers.pop() if len(readers) == 1 else None
    if type(norm) not in NORMS or norm.running_mean is None or "forward" in vars(norm):
        return None
    # The norm's channels, the second dimension, must be the layer's outputs.
    is_alone = all(
        len(output.readers) == 1 and not output.escaped and output.dims == layer.weight.dim()
        for output in used.outputs
    )
    return (
        norm if is_alone and usage[norm].count == used.count and not usage[norm].exposed else None
    )


def _fold(layer: Any, norm: Any) -> None:
    """`γ·(Wx + b − μ)/σ + β` is `(γ/σ)·W x + (γ/σ)·(b − μ) + β`. Zeros stay zeros."""
    scale = torch.rsqrt(norm.running_var + norm.eps) * (1 if norm.weight is None else norm.weight)
    shift = (0 if layer.bias is None else layer.bias) - norm.running_mean
    weight = layer.weight.clone().mul_(scale.view(-1, *[1] * (layer.weight.dim() - 1)))
    bias = scale * shift + (0 if norm.bias is None else norm.bias)
    layer.weight, layer.bias = (nn.Parameter(x, requires_grad=False) for x in (weight, bias))
    Surgery().replace(norm, FoldedNorm())
