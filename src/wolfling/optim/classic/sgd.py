"""Stochastic gradient descent."""

from typing import Unpack

from torch import nn
from torch.optim.optimizer import ParamsT

from wolfling.optim.base import Optimizer
from wolfling.optim.options import Group, Rate, SharedOptions, torch_only
from wolfling.rules import classic


class SGD(Optimizer):
    """Stochastic gradient descent with optional momentum, as `torch.optim.SGD`.

        b ← momentum·b + (1 − dampening)·g,   x ← x − lr·b

    Nesterov's form steps by `g + momentum·b` instead (Sutskever et al. 2013).

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        momentum: The decay rate of `b`. At 0 there is no state.
        dampening: Scales down each gradient that joins `b`, after the first.
        weight_decay: Adds this multiple of the weights to the gradient.
        nesterov: Use Nesterov's momentum.
        maximize: Climb the objective instead of descending it.
        foreach: Accepted as in torch, with no effect.
        differentiable: Must be False.
        fused: Accepted as in torch, with no effect.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.SGD([x], lr=0.1)
        >>> for _ in range(50):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = classic.sgd
    torch_options = torch_only("fused")

    def __init__(
        self,
        params: ParamsT | nn.Module,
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
