"""The ways of training that `compress` compares.

An optimizer's function says by its arguments what it trains for. One that takes `level` gets a run
for each level. One that takes `aim` gets one run, which is compressed to every level. So does one
that takes neither. Any of them may take `by`, and `example`, which is a batch of inputs.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import wolfling as wf
from wolfling.lab.compression.gradual import GradualPruning
from wolfling.lab.compression.measurement import By
from wolfling.lab.compression.pat import pruning_aware
from wolfling.lab.contenders import Contender
from wolfling.optim.options import Group

USUAL_RATE = 5e-3
ADAM = Contender("Adam", torch.optim.Adam, {"lr": USUAL_RATE})


def built_in(by: By) -> dict[str, Contender]:
    """Return the contenders for a kind of compression, by their names on the command line."""
    sfw = Contender("SFW", _sfw, {"lr": 0.5})
    if by == "rank":
        decayed = Contender("AdamW, decay 1", torch.optim.AdamW, {"lr": 2e-3, "weight_decay": 1})
        ball = Contender("Adam in SpectralKSupport", adam_in_balls, {"lr": 1e-3})
        return {"wolfling": ball, "adamw": decayed, "sfw": sfw, "adam": ADAM}
    usual = {"lr": USUAL_RATE}
    if by == "filter":
        removal = Contender("Sparsity by channels", _sparsity_by_channel, usual)
        gradual = Contender("gradual pruning", _gradual_by_channel, usual)
        return {"wolfling": removal, "gradual": gradual, "adam": ADAM}
    return {
        "wolfling": Contender("Sparsity", _sparsity, usual),
        "uniform": Contender("Sparsity, uniform", _sparsity, usual | {"uniform": True}),
        "ksupport": Contender("Adam in KSupport", adam_in_balls, usual),
        "gradual": Contender("gradual pruning", GradualPruning, usual),
        "lamp": Contender("gradual pruning, LAMP", GradualPruning, usual | {"score": "lamp"}),
        "pat": Contender("torchao PAT", pruning_aware, usual),
        "sfw": sfw,
        "adam": ADAM,
    }


def by_default(by: By) -> list[str]:
    """Name the contenders that run when none are asked for: all that are installed."""
    return [name for name in built_in(by) if name != "pat" or find_spec("torchao")]


def _sparsity(
    model: nn.Module, level: float, total_steps: int, lr: float, **options: Any
) -> Optimizer:
    return wf.Adam(model, lr, sparsity=wf.Sparsity(level, total_steps, **options))


def adam_in_balls(
    model: nn.Module, by: By, aim: float, total_steps: int, lr: float, **options: Any
) -> Optimizer:
    """Build Adam on `sparse_groups` or `low_rank_groups`."""
    return wf.Adam(_groups(model, by, aim, total_steps), lr=lr, **options)


def _sparsity_by_channel(
    model: nn.Module, example: Tensor, level: float, total_steps: int, lr: float
) -> Optimizer:
    return _sparsity(model, level, total_steps, lr, by=wf.channels(model, example))


def _gradual_by_channel(
    model: nn.Module, example: Tensor, level: float, total_steps: int, lr: float
) -> Optimizer:
    return GradualPruning(model, level, total_steps, lr, channels=wf.channels(model, example))


def _sfw(model: nn.Module, by: By, aim: float, total_steps: int, lr: float) -> Optimizer:
    """SFW takes the same balls, but only learns in wider ones."""
    return wf.SFW(_groups(model, by, aim, total_steps, lr=lr, scale=10), lr)


def _groups(model: nn.Module, by: By, aim: float, total_steps: int, **options: Any) -> list[Group]:
    ramp = min(100, total_steps // 4)
    if by == "rank":
        return wf.low_rank_groups(model, 1 - aim, ramp=ramp, **options)
    return wf.sparse_groups(model, aim, ramp=ramp, **options)
