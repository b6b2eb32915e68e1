"""What a sparse copy has beside its layers, and `to_dense`, which takes it all away again."""

from functools import partial
from typing import Any

import torch
from torch import nn

from wolfling._compat.layers import uncompiled
from wolfling.layers import attention, forms
from wolfling.layers.base import SparseLayer
from wolfling.layers.convolution import ChannelsLastMaxPool
from wolfling.layers.loading import match_layers
from wolfling.layers.zeros import keep_zeros, release_zeros
from wolfling.model.copies import Model, working_copy
from wolfling.model.fused_paths import return_to_fused_path
from wolfling.model.tensors import SPARSE_FORMAT, check_model

_FORMAT_NUMBER = 2


def equip(copy: nn.Module) -> None:
    """Let a copy load any other's state, keep its zeros, and save itself for Hugging Face."""
    copy = uncompiled(copy)  # Its wrapper has no attributes of its own.
    copy.register_buffer(SPARSE_FORMAT, torch.tensor(_FORMAT_NUMBER))
    vars(copy)["_loading_hooks"] = [
        copy.register_load_state_dict_pre_hook(match_layers),
        copy.register_load_state_dict_post_hook(keep_zeros),
    ]
    keep_zeros(copy)
    for part in copy.modules():
        if hasattr(type(part), "save_pretrained"):  # A shrunk model's refusal stays.
            vars(part).setdefault("save_pretrained", partial(save_as_dense, part))


def save_as_dense(model: Any, /, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    """`save_pretrained` of a sparse copy. It writes the layers that `from_pretrained` builds."""
    dense = working_copy(model)
    if state_dict is not None:
        dense.load_state_dict(state_dict)
    densify(dense)
    return dense.save_pretrained(*args, **kwargs)


def to_dense(model: Model) -> Model:
    """Return a copy of a sparse model in ordinary layers, whose weights have the same zeros.

    This undoes [`to_sparse`][wolfling.to_sparse], and keeps what the model has learned since. The
    result's `state_dict` fits the original architecture.

    Args:
        model: A copy from `to_sparse`, a part of one, or a model that holds one. It is not changed.

    Examples:
        >>> pruned = wf.prune(nn.Linear(64, 64), 0.9)
        >>> fast = wf.to_sparse(pruned, torch.randn(8, 64), min_sparsity=0.5)
        >>> torch.equal(wf.to_dense(fast).weight, pruned.weight)
        True
    """
    check_model(model)
    with torch.inference_mode(False):
        copy = working_copy(model)
        densify(copy)
    return copy


def densify(model: nn.Module) -> None:
    """Do as `to_dense` does, in place."""
    for weight, layers in forms.holders_by_weight(model).items():
        if isinstance(layers[0], SparseLayer) and layers[0].values is weight:
            forms.make_dense(layers)
    for layer in list(model.modules()):
        release_zeros(layer)
        return_to_fused_path(layer)
        if isinstance(layer, attention.SplitAttention):
            attention.join(layer)
        if isinstance(layer, ChannelsLastMaxPool):
            layer.__class__ = nn.MaxPool2d  # type: ignore[assignment]
        if getattr(vars(layer).get("save_pretrained"), "func", None) is save_as_dense:
            del vars(layer)["save_pretrained"]
        if hooks := vars(layer).pop("_loading_hooks", None):
            delattr(layer, SPARSE_FORMAT)
            for hook in hooks:
                hook.remove()
