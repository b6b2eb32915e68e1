"""Gives a model the layers that a saved sparse copy had.

Which layers are sparse depends on timings, so two copies of one model may differ. The keys of a
`state_dict` say which were, and that is all that is needed to load it into any of them.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from wolfling.layers.attention import SplitAttention
from wolfling.layers.folding import NORMS
from wolfling.layers.layers import FoldedNorm
from wolfling.layers.matrix import Matrix
from wolfling.layers.surgery import Surgery, is_attention, original_of, sparse_class


def match_layers(model: nn.Module, state: Mapping[str, Any], prefix: str = "", *_: Any) -> None:
    """Replace layers in place so that `state` fits. If its indices are invalid, change nothing."""
    surgery = Surgery()
    try:
        _match(model, state, prefix, surgery)
    except BaseException:
        surgery.undo()
        raise
    surgery.leave_fused_paths(model)
    surgery.commit()


def _match(module: nn.Module, state: Mapping[str, Any], prefix: str, surgery: Surgery) -> None:
    original = original_of(module)
    dense = original or module

    def has(*names: str) -> bool:
        return any(prefix + name in state for name in names)

    if original and has("weight", "in_proj_weight", "q_proj_weight"):
        surgery.replace(module, copy.deepcopy(original).to_empty(device="cpu"))
    elif (kind := sparse_class(dense)) and (matrix := Matrix.from_state(state, prefix)):
        try:
            surgery.replace(module, kind(dense, matrix))  # type: ignore[arg-type]
        except ValueError as error:
            raise ValueError(f"Cannot load the layer {prefix[:-1]!r}. {error}") from error
    elif is_attention(module) and has("q_proj.weight", "q_proj.columns"):
        surgery.replace(module, SplitAttention(module))  # type: ignore[arg-type]
    elif type(module) in NORMS and has("folded"):
        surgery.replace(module, FoldedNorm())
    if sparse_class(module) and module.bias is None and has("bias"):  # A folded norm's.
        bias = nn.Parameter(torch.zeros(len(module.weight)), requires_grad=False)
        surgery.assign(module, "bias", bias)
    for name, child in module.named_children():
        _match(child, state, f"{prefix}{name}.", surgery)
