"""Adam and its variants."""

from typing import Unpack

from torch import nn
from torch.optim.optimizer import ParamsT

from wolfling.optim.base import Optimizer
from wolfling.optim.options import Betas, Group, Rate, SharedOptions, torch_only
from wolfling.rules import classic


class Adam(Optimizer):
    """Momentum, scaled for each weight by the size of its gradients, as `torch.optim.Adam`.

        m ← β₁·m + (1 − β₁)·g,   v ← β₂·v + (1 − β₂)·g²
        x ← x − lr·m̂/(√v̂ + eps),   m̂ = m/(1 − β₁ᵗ),   v̂ = v/(1 − β₂ᵗ)

    The method is Kingma and Ba's (2015).

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of `m` and `v`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        amsgrad: Use the running maximum of `v` (Reddi et al. 2018).
        maximize: Climb the objective instead of descending it.
        foreach: Accepted as in torch, with no effect.
        capturable: Must be False.
        differentiable: Must be False.
        fused: Accepted as in torch, with no effect.
        decoupled_weight_decay: Decay the weights as `AdamW` does.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.Adam([x], lr=0.1)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = classic.adam
    torch_options = torch_only("fused", "capturable")

    def __init__(
        self,
        params: ParamsT | nn.Module,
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
    """Adam whose weight decay bypasses the moments, as `torch.optim.AdamW`.

        x ← x − lr·(m̂/(√v̂ + eps) + weight_decay·x)

    `m̂` and `v̂` are [`Adam`][wolfling.Adam]'s. The method is Loshchilov and Hutter's (2019).

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of `m` and `v`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Each step shrinks the weights by `lr` times this.
        amsgrad: Use the running maximum of `v`.
        maximize: Climb the objective instead of descending it.
        foreach: Accepted as in torch, with no effect.
        capturable: Must be False.
        differentiable: Must be False.
        fused: Accepted as in torch, with no effect.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.AdamW([x], lr=0.1)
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
    """Adam with Nesterov momentum, as `torch.optim.NAdam`.

        μₜ = β₁·(1 − 0.96^(t·momentum_decay)/2),   Mₜ = μ₁·…·μₜ
        x ← x − lr·((1 − μₜ)·g/(1 − Mₜ) + μₜ₊₁·m/(1 − Mₜ₊₁))/(√v̂ + eps)

    `m` and `v̂` are [`Adam`][wolfling.Adam]'s. The method is Dozat's (2016).

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of `m` and `v`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        momentum_decay: How fast the momentum `μ` rises towards β₁.
        decoupled_weight_decay: Decay the weights as `AdamW` does.
        maximize: Climb the objective instead of descending it.
        foreach: Accepted as in torch, with no effect.
        capturable: Must be False.
        differentiable: Must be False.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.NAdam([x], lr=0.1)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = classic.nadam
    torch_options = torch_only("capturable")

    def __init__(
        self,
        params: ParamsT | nn.Module,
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
