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

from wolfling.model.matrices import matrices

_BY_CHANCE = 1e-5  # A large tensor that was never pruned may have such a share of zeros.

_zeros_before_step = WeakIdKeyDictionary()
"""For each weight that has had a gradient since its last step, where its zeros are."""


class KeptZeros:
    """Hooks on a layer's pruned weights. It sets them again when it is copied or unpickled."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.weights, self.hooks = weights, []
        for weight in weights:
            is_trained = weight.requires_grad
            hook = unserializable_hook(partial(_mask_gradient, weakref.ref(weight)))
            self.hooks.append(weight.requires_grad_().register_hook(hook))
            weight.requires_grad_(is_trained)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptZeros, (self.weights,)

    def remove(self) -> None:
        for weight, hook in zip(self.weights, self.hooks, strict=True):
            hook.remove()
            _zeros_before_step.pop(weight, None)


def keep_zeros(model: nn.Module, *_: Any) -> None:
    """Find the matrices that are pruned now. It also runs after a state is loaded."""
    pruned: dict[nn.Module, list[nn.Parameter]] = {}
    for matrix in matrices(model).values():
        if _is_pruned(matrix.tensor, getattr(matrix.layer, "padding_idx", None)):
            pruned.setdefault(matrix.layer, []).append(matrix.tensor)
    for layer in model.modules():
        release_zeros(layer)
    for layer, weights in pruned.items():
        vars(layer)["_kept_zeros"] = KeptZeros(weights)


def release_zeros(layer: nn.Module) -> None:
    if kept := vars(layer).pop("_kept_zeros", None):
        kept.remove()


def _is_pruned(weight: Tensor, padding_row: int | None) -> bool:
    """A weight that is all zeros is not yet trained, and a table's padding starts as zeros."""
    if not weight.is_floating_point() or weight.layout != torch.strided or weight.is_inference():
        return False
    nonzeros = int(weight.count_nonzero())
    padding = 0 if padding_row is None else int((weight[padding_row] == 0).sum())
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
