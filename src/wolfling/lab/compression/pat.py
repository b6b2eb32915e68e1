"""A straight-through rival: torchao's pruning-aware training (PAT)."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from wolfling.lab.compression.gradual import END, START
from wolfling.lab.errors import InputError
from wolfling.model.selection import is_covered


def pruning_aware(
    model: nn.Module, level: float, total_steps: int, lr: float, *, weight_decay: float = 0.0
) -> Optimizer:
    """Wrap AdamW in torchao's `PruneOptimizer`, with one magnitude threshold over all weights.

    Sparsity rises over the same part of the run as in `GradualPruning`. Until then a removed
    weight can return; afterwards the mask is frozen, which PAT calls healing.
    """
    try:
        from torchao.prototype.pat.optim import PruneOptimizer
    except ImportError as error:
        raise InputError("PAT needs torchao 0.18 or later: pip install torchao") from error
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    pruned: dict[str, Any] = {
        "params": [weight for weight in trained if is_covered(weight)],
        "group_type": "KElementGrouper",
        "k": 1,
        "prox_type": "GlobalMinSparsityConstraint",
        "min_sparsity": level,
        "min_sparsity_schedule": True,
    }
    dense: dict[str, Any] = {"params": [weight for weight in trained if not is_covered(weight)]}
    adamw = torch.optim.AdamW([pruned, dense], lr, weight_decay=weight_decay, fused=True)
    return PruneOptimizer(adamw, int(START * total_steps), int(END * total_steps) + 1)
