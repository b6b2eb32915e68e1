"""Keeps the zeros of the pruned weights that stay dense, while a sparse copy is trained.

Their gradients are masked, which is enough for most optimizers. Some, such as Muon, also move a
weight whose gradient is zero, so the zeros are written again after each step.
"""

import weakref
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from wolfling.layers.base import SparseLayer
from wolfling.layers.forms import holders_by_weight

_BY_CHANCE = 1e-5  # A large tensor that was never pruned may have such a share of zeros.

_zeros_before_step = WeakIdKeyDictionary()
"""For each weight that has had a gradient since its last step, where its zeros are."""


class KeptZeros:
    """The hook on one pruned weight. It is set again when the model is copied or unpickled."""

    def __init__(self, weight: Tensor) -> None:
        is_trained = weight.requires_grad
        hook = unserializable_hook(partial(_mask_gradient, weakref.ref(weight)))
        self.weight, self.hook = weight, weight.requires_grad_().register_hook(hook)
        weight.requires_grad_(is_trained)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptZeros, (self.weight,)


def keep_zeros(model: nn.Module, *_: Any) -> None:
    """Find the dense parameters that are pruned now. It also runs after a state is loaded."""
    for layer in model.modules():
        release_zeros(layer)
    for weight, holders in holders_by_weight(model).items():
        layer = holders[0]
        are_values = isinstance(layer, SparseLayer) and layer.values is weight
        if not are_values and _is_pruned(weight, getattr(layer, "padding_idx", None)):
            vars(layer).setdefault("_kept_zeros", []).append(KeptZeros(weight))


def release_zeros(layer: nn.Module) -> None:
    for kept in vars(layer).pop("_kept_zeros", ()):
        kept.hook.remove()
        _zeros_before_step.pop(kept.weight, None)


def _is_pruned(weight: Tensor, padding_row: int | None) -> bool:
    """A weight that is all zeros is not yet trained, and a table's padding starts as zeros."""
    is_plain = weight.is_floating_point() and weight.layout == torch.strided
    if not is_plain or weight.is_inference() or weight.is_meta:
        return False
    nonzeros = int(weight.count_nonzero())
    padding = 0
    if isinstance(padding_row, int) and weight.dim() == 2 and padding_row < len(weight):
        padding = int((weight[padding_row] == 0).sum())
    return nonzeros > 0 and weight.numel() - nonzeros - padding > _BY_CHANCE * weight.numel()


def _mask_gradient(reference: weakref.ref[Tensor], gradient: Tensor | None) -> Tensor | None:
    if gradient is None or (weight := reference()) is None:
        return gradient
    _watch_steps()
    is_zero = _zeros_before_step[weight] = weight.detach().logical_not()
    return gradient * ~is_zero if gradient.is_sparse else gradient.masked_fill(is_zero, 0)


@cache
def _watch_steps() -> None:
    register_optimizer_step_post_hook(_restore_zeros)


def _restore_zeros(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _zeros_before_step:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if (is_zero := _zeros_before_step.pop(weight, None)) is not None:
                    weight.detach().masked_fill_(is_zero, 0)
                    if group.get("ema") and "average" in optimizer.state.get(weight, ()):
                        optimizer.state[weight]["average"].masked_fill_(is_zero, 0)
