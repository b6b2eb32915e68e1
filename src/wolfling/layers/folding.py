"""Folds BatchNorm into the layer before it."""

import copy
from collections.abc import Mapping
from functools import cache
from inspect import isfunction
from typing import Any

import torch
from torch import fx, nn

from wolfling.layers.layers import FoldedNorm
from wolfling.layers.observation import Usage
from wolfling.layers.surgery import Surgery

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)

_SHAPE_READS = ("size", "dim", "shape", "ndim", "dtype", "device")

Calls = dict[nn.Module, list[fx.Node]]


def fold_norms(usage: Mapping[nn.Module, Usage]) -> None:
    """Fold each norm that reads all of one layer's outputs, alone, and nothing else.

    The example shows that for one input. It holds for every input only if the code that calls the
    pair cannot branch on its arguments, which symbolic tracing shows.
    """
    calls_in = cache(_trace)
    pairs = {layer: norm for layer in usage if (norm := _only_reader(layer, usage))}
    for layer, norm in pairs.items():
        first, second = usage[layer].callers, usage[norm].callers
        root = [caller for caller in first if caller in second][-1]
        calls = calls_in(root, frozenset(first).symmetric_difference(second))
        sites = calls.get(layer, [])
        is_complete = len(sites) * usage[root].count == usage[layer].count
        if is_complete and list(map(_readers, sites)) == [[one] for one in calls.get(norm, [])]:
            _fold(layer, norm)


class _Tracer(fx.Tracer):
    """Follows the code of `root` and of the modules in `entered`. Helper functions stay opaque."""

    def __init__(self, root: nn.Module, entered: frozenset[nn.Module]) -> None:
        scopes = (getattr(module.forward, "__globals__", {}) for module in (root, *entered))
        helpers = (value for scope in scopes for value in scope.values() if isfunction(value))
        super().__init__(autowrap_functions=tuple(helpers))
        self.entered = entered

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return m not in self.entered and type(m) is not nn.Identity


def _trace(root: nn.Module, entered: frozenset[nn.Module]) -> Calls:
    """Return where `root` calls each module, or nothing if that may depend on its arguments."""
    try:
        graph = _Tracer(root, entered).trace(copy.copy(root))  # Tracing can set attributes.
    except Exception:  # A model's code may raise anything when it is given symbols.
        return {}
    calls: Calls = {}
    for node in graph.find_nodes(op="call_module"):
        calls.setdefault(root.get_submodule(node.target), []).append(node)
    return calls


def _readers(node: fx.Node) -> list[fx.Node]:
    def name(user: fx.Node) -> object:
        return user.args[1] if user.target is getattr else user.op == "call_method" and user.target

    return [user for user in node.users if name(user) not in _SHAPE_READS]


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
