"""Adagrad, and its two forms that forget old gradients."""

from typing import Unpack

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from wolfling.engine.entry import create_state
from wolfling.optim.base import Optimizer
from wolfling.optim.options import Group, Rate, SharedOptions, torch_only
from wolfling.rules import classic


class Adagrad(Optimizer):
    """Steps that shrink as each weight's gradients add up, as `torch.optim.Adagrad`.

        s ← s + g²,   x ← x − lr/(1 + (t − 1)·lr_decay) · g/(√s + eps)

    It suits rare features, such as the rows of an embedding (Duchi et al. 2011).

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        lr_decay: How fast the rate falls with the step `t`.
        weight_decay: Adds this multiple of the weights to the gradient.
        initial_accumulator_value: The first value of `s`.
        eps: Added to the denominator, to keep it above 0.
        foreach: Accepted as in torch, with no effect.
        maximize: Climb the objective instead of descending it.
        differentiable: Must be False.
        fused: Accepted as in torch, with no effect.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.Adagrad([x], lr=1.0)
        >>> for _ in range(50):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = classic.adagrad
    torch_options = torch_only("fused")

    def __init__(
        self,
        params: ParamsT | nn.Module,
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
    """Steps scaled by the ratio of recent steps to recent gradients, as `torch.optim.Adadelta`.

        v ← rho·v + (1 − rho)·g²,   d = g·√(u + eps)/√(v + eps)
        u ← rho·u + (1 − rho)·d²,   x ← x − lr·d

    The method is Zeiler's (2012).

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        rho: The decay rate of `v` and `u`.
        eps: Added to both averages. It sets the size of the first steps.
        weight_decay: Adds this multiple of the weights to the gradient.
        foreach: Accepted as in torch, with no effect.
        maximize: Climb the objective instead of descending it.
        capturable: Must be False.
        differentiable: Must be False.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.Adadelta([x], eps=1e-2)
        >>> for _ in range(50):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = classic.adadelta
    torch_options = torch_only("capturable")

    def __init__(
        self,
        params: ParamsT | nn.Module,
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
    """Steps scaled by a moving average of squared gradients, as `torch.optim.RMSprop`.

        v ← alpha·v + (1 − alpha)·g²,   x ← x − lr·g/(√v + eps)

    The method is Tieleman and Hinton's (2012).

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        alpha: The decay rate of `v`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        momentum: The decay rate of a sum of the scaled gradients, which then makes the step.
        centered: Divide by the gradient's standard deviation, not by its root mean square.
        capturable: Must be False.
        foreach: Accepted as in torch, with no effect.
        maximize: Climb the objective instead of descending it.
        differentiable: Must be False.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.RMSprop([x], lr=0.1)
        >>> for _ in range(50):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = classic.rmsprop
    torch_options = torch_only("capturable")

    def __init__(
        self,
        params: ParamsT | nn.Module,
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
