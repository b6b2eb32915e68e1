"""The variants of Adam that the two papers compare themselves with.

Below, `m` and `v` are Adam's raw moments, and `c = √(1−β₂ᵗ)/(1−β₁ᵗ)`.
"""

from typing import Unpack

from torch.optim.optimizer import ParamsT

from wolfling.optim.base import Optimizer
from wolfling.optim.options import Betas, Group, Rate, SharedOptions
from wolfling.ranges import NON_NEGATIVE
from wolfling.rules import adaptive


class AdaBound(Optimizer):
    """Adam whose rate is clipped between bounds that close in on SGD's (Luo et al. 2019).

        Δ = −clip(lr·c/(√v+ε), F·(1 − 1/(gamma·t+1)), F·(1 + 1/(gamma·t)))·m

    It gives the results of the authors' `adabound` package, and loads its checkpoints.

    Args:
        final_lr: Where the bounds meet. It follows a schedule: `F = final_lr·lr/base_lr`.
        gamma: How fast they meet.
        amsbound: Use the running maximum of `v`, which makes this AMSBound.
        base_lr: By default, the `lr` that the group is built with.
    """

    rule = adaptive.adabound

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsbound: bool = False,
        *,
        base_lr: float | None = None,
        maximize: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            final_lr=final_lr,
            gamma=gamma,
            eps=eps,
            weight_decay=weight_decay,
            amsbound=amsbound,
            base_lr=base_lr,
            maximize=maximize,
            **shared,
        )

    @classmethod
    def _complete(cls, group: Group) -> None:
        if group["base_lr"] is None:
            group["base_lr"] = NON_NEGATIVE.check("lr", group["lr"])
            if not group["base_lr"]:
                raise ValueError(
                    "AdaBound's bounds are relative to its first lr, so that must be above 0: "
                    "build it with the peak lr, and warm up with a scheduler"
                )

    def _is_counterpart(self, saved: Group) -> bool:
        return "amsbound" in saved


class DiffGrad(Optimizer):
    """Adam that slows where the gradient `g` is close to the last one, `q` (Dubey et al. 2019).

    Δ = −lr·c·sigmoid(|g − q|)·m/(√v+ε)
    """

    rule = adaptive.diffgrad

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            **shared,
        )


class AdaHMG(Optimizer):
    """Adam with a hybrid second moment (Hu and Zheng 2019).

        h ← k1·h² + k2·v,   Δ = −lr·c·m/(√h+ε)

    As published, `h` overflows once it passes `1/k1`, and the weight freezes for good. Here it
    restarts at that point. All other results are as published.
    """

    rule = adaptive.adahmg

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        k1: float = 0.5,
        k2: float = 0.3,
        *,
        maximize: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            k1=k1,
            k2=k2,
            maximize=maximize,
            **shared,
        )
