"""The variants of Adam that the two papers compare themselves with."""

from typing import Unpack

from torch import nn
from torch.optim.optimizer import ParamsT

from wolfling.optim.base import Optimizer
from wolfling.optim.options import Betas, Group, Rate, SharedOptions
from wolfling.ranges import NON_NEGATIVE
from wolfling.rules import adaptive


class AdaBound(Optimizer):
    """Adam whose rate is clipped between bounds that close in on SGD's (Luo et al. 2019).

        x ← x − clip(lr·c/(√v + eps), F·(1 − 1/(gamma·t + 1)), F·(1 + 1/(gamma·t)))·m

    `m` and `v` are [`Adam`][wolfling.Adam]'s, and `c = √(1 − β₂ᵗ)/(1 − β₁ᵗ)`.
    It gives the results of the authors' `adabound` package, and loads its checkpoints.

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of `m` and `v`.
        final_lr: Where the bounds meet. It follows a schedule: `F = final_lr·lr/base_lr`.
        gamma: How fast they meet.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        amsbound: Use the running maximum of `v`, which makes this AMSBound.
        base_lr: By default, the `lr` that the group is built with.
        maximize: Climb the objective instead of descending it.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.AdaBound([x], lr=0.1)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = adaptive.adabound

    def __init__(
        self,
        params: ParamsT | nn.Module,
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
    """Adam that slows where the gradient is close to the last one, `q` (Dubey et al. 2019).

        x ← x − lr·c·sigmoid(|g − q|)·m/(√v + eps)

    `m` and `v` are [`Adam`][wolfling.Adam]'s, and `c = √(1 − β₂ᵗ)/(1 − β₁ᵗ)`.

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of `m` and `v`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        maximize: Climb the objective instead of descending it.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.DiffGrad([x], lr=0.2)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = adaptive.diffgrad

    def __init__(
        self,
        params: ParamsT | nn.Module,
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

        h ← k1·h² + k2·v,   x ← x − lr·c·m/(√h + eps)

    `m` and `v` are [`Adam`][wolfling.Adam]'s, and `c = √(1 − β₂ᵗ)/(1 − β₁ᵗ)`.
    As published, `h` overflows once it passes `1/k1`, and the weight freezes for good. Here it
    restarts at that point. All other results are as published.

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of `m` and `v`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        k1: The weight of the last `h`, squared.
        k2: The weight of `v`.
        maximize: Climb the objective instead of descending it.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.AdaHMG([x], lr=0.1)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = adaptive.adahmg

    def __init__(
        self,
        params: ParamsT | nn.Module,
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
