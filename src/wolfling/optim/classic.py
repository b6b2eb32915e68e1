"""Drop-in replacements for `torch.optim`'s optimizers.

They have the same arguments, defaults, state names and results, and load its checkpoints.
`foreach` and `fused` change nothing. `capturable=True` and `differentiable=True` are refused.
"""

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from wolfling.engine.entry import create_state
from wolfling.optim.base import Optimizer
from wolfling.optim.options import IGNORED, UNSUPPORTED, Betas, Group, Rate, SharedOptions
from wolfling.rules import classic

_WAYS = {"foreach": IGNORED, "differentiable": UNSUPPORTED}
_FUSED, _CAPTURABLE = {"fused": IGNORED}, {"capturable": UNSUPPORTED}


class SGD(Optimizer):
    """Stochastic gradient descent, with plain or Nesterov momentum, as `torch.optim.SGD`."""

    rule = classic.sgd
    torch_options = _WAYS | _FUSED

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Rate = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            **shared,
        )

    def _is_counterpart(self, saved: Group) -> bool:
        return "dampening" in saved


class Adagrad(Optimizer):
    """Steps scaled by each weight's sum of squared gradients, as `torch.optim.Adagrad`."""

    rule = classic.adagrad
    torch_options = _WAYS | _FUSED

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
            **shared,
        )

    def _is_counterpart(self, saved: Group) -> bool:
        return "initial_accumulator_value" in saved

    def share_memory(self) -> None:
        """Move the state to shared memory, creating it first, for workers that share one model."""
        every = self._groups.read(self.param_groups, self.defaults)
        for group, settings in zip(self.param_groups, every, strict=True):
            for param in group["params"]:
                create_state(param, self.state[param], settings)
                for value in self.state[param].values():
                    if isinstance(value, Tensor):
                        value.share_memory_()


class Adadelta(Optimizer):
    """Steps scaled by the ratio of recent steps to recent gradients, as `torch.optim.Adadelta`."""

    rule = classic.adadelta
    torch_options = _WAYS | _CAPTURABLE

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            **shared,
        )

    def _is_counterpart(self, saved: Group) -> bool:
        return "rho" in saved


class RMSprop(Optimizer):
    """Steps scaled by a moving average of squared gradients, as `torch.optim.RMSprop`."""

    rule = classic.rmsprop
    torch_options = _WAYS | _CAPTURABLE

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            **shared,
        )

    def _is_counterpart(self, saved: Group) -> bool:
        return "centered" in saved


class Adam(Optimizer):
    """Adam and AMSGrad, as `torch.optim.Adam`."""

    rule = classic.adam
    torch_options = _WAYS | _FUSED | _CAPTURABLE

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            **shared,
        )

    def _is_counterpart(self, saved: Group) -> bool:
        decoupled = self.defaults["decoupled_weight_decay"]
        return "amsgrad" in saved and saved.get("decoupled_weight_decay", decoupled) == decoupled


class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **shared,
        )


class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam`."""

    rule = classic.nadam
    torch_options = _WAYS | _CAPTURABLE

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            **shared,
        )

    def _is_counterpart(self, saved: Group) -> bool:
        return "momentum_decay" in saved
