"""The two optimizers of the gradient-sensitive paper (Liu et al. 2021)."""

from dataclasses import replace
from typing import Any, Unpack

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
    """`Adam` with `sensitivity=GradientSensitive(base, normalize)`, and no more."""

    def __init__(
        self,
        params: ParamsT,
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
    """`RMSprop` with `sensitivity=GradientSensitive(base, normalize)`, and no more."""

    def __init__(
        self,
        params: ParamsT,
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
