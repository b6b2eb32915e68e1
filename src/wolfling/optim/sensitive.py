"""The two optimizers of the gradient-sensitive paper (Liu et al. 2021)."""

from dataclasses import replace
from typing import Any, Unpack

from torch import nn
from torch.optim.optimizer import ParamsT

from wolfling.optim.base import Optimizer
from wolfling.optim.classic import Adam, RMSprop
from wolfling.optim.options import Betas, EngineOptions, Group, Rate, factor_of
from wolfling.rules.sensitivity import GradientSensitive


class _Sensitive(Optimizer):
    """Lets a group give `base` and `normalize` by name, as the constructor does."""

    def add_param_group(self, param_group: Group) -> None:
        named: dict[str, Any] = {
            k: param_group[k] for k in ("base", "normalize") if k in param_group
        }
        if named:
            param_group = {key: value for key, value in param_group.items() if key not in named}
            param_group["sensitivity"] = replace(factor_of(self.defaults["sensitivity"]), **named)
        super().add_param_group(param_group)


class GSAdam(_Sensitive, Adam):
    """Adam whose move is scaled by the gradient-sensitive factor (Liu et al. 2021).

        x ← x + k·Δ,   k = 2/(1 + base^(−g·q))

    `Δ` is [`Adam`][wolfling.Adam]'s move and `q` the last gradient. This is `Adam` with
    `sensitivity=GradientSensitive(base, normalize)`, and no more.

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of `m` and `v`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        base: At least 1. A larger base makes `k` steeper.
        normalize: Divide `g·q` by the mean of `g²` and `q²`, so that the loss's scale has no
            effect.
        maximize: Climb the objective instead of descending it.
        **shared: The [options that every optimizer takes][wolfling.optim.options.EngineOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.GSAdam([x], lr=0.1)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        base: float = 15,
        normalize: bool = False,
        maximize: bool = False,
        **shared: Unpack[EngineOptions],
    ) -> None:
        options: dict[str, Any] = {"sensitivity": GradientSensitive(base, normalize), **shared}
        super().__init__(params, lr, betas, eps, weight_decay, maximize=maximize, **options)


class GSRMSprop(_Sensitive, RMSprop):
    """RMSprop whose move is scaled by the gradient-sensitive factor (Liu et al. 2021).

        x ← x + k·Δ,   k = 2/(1 + base^(−g·q))

    `Δ` is [`RMSprop`][wolfling.RMSprop]'s move and `q` the last gradient. This is `RMSprop` with
    `sensitivity=GradientSensitive(base, normalize)`, and no more.

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        alpha: The decay rate of the average of `g²`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        base: At least 1. A larger base makes `k` steeper.
        normalize: Divide `g·q` by the mean of `g²` and `q²`, so that the loss's scale has no
            effect.
        maximize: Climb the objective instead of descending it.
        **shared: The [options that every optimizer takes][wolfling.optim.options.EngineOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.GSRMSprop([x], lr=0.1)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        base: float = 15,
        normalize: bool = False,
        maximize: bool = False,
        **shared: Unpack[EngineOptions],
    ) -> None:
        options: dict[str, Any] = {"sensitivity": GradientSensitive(base, normalize), **shared}
        super().__init__(params, lr, alpha, eps, weight_decay, maximize=maximize, **options)
