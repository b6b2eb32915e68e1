"""The optimizers that were designed around a Frank-Wolfe step."""

from typing import Literal, Unpack

from torch.optim.optimizer import ParamsT

from wolfling.optim.base import Optimizer
from wolfling.optim.options import Betas, Group, Rate, SharedOptions
from wolfling.rules import frank_wolfe
from wolfling.sets import Box


class FWAdaBound(Optimizer):
    """AdaBound with a Frank-Wolfe step in place of projection (Wang et al. 2022).

        u ← β·u + (1 − β)·g,   β = β₁·beta1_decay^(t−1),   Δ = −(gain·lr/2)·u
        limit = min(1, clip(lr/(√d + eps), final_lr·low(t), final_lr·high(t)) / √t)

    `Δ` joins the move still owed, which steps of at most `limit` towards a vertex pay off.
    `d` is the larger of the last two moving averages of `g²`, and the bounds are
    [`AdaBound`][wolfling.AdaBound]'s. Unless another constraint is given, the set is
    `Box(grows=True)`, which bounds each step but not where the weights end up. With the safeguards,
    that is close to momentum SGD with a bounded step.

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of `u` and `d`.
        eps: Added to the denominator, to keep it above 0.
        weight_decay: Adds this multiple of the weights to the gradient.
        gain: The paper's η is `gain·lr`, so that `lr` and schedulers scale the move.
        final_lr: Where the bounds meet: by default 2, or 0.01 without the safeguards.
        gamma: How fast they meet: by default 0.01, or 1 without the safeguards.
        beta1_decay: The factor by which β shrinks on each step.
        safeguards: Bound what is owed and search the line. False gives Algorithm 1 as printed.
        maximize: Climb the objective instead of descending it.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.FWAdaBound([x], lr=1e-3)
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = frank_wolfe.fwadabound

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        gain: float = 200,
        final_lr: float | None = None,
        gamma: float | None = None,
        beta1_decay: float = 1.0,
        safeguards: bool = True,
        maximize: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        shared.setdefault("constraint", Box(grows=True))
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            gain=gain,
            final_lr=final_lr,
            gamma=gamma,
            beta1_decay=beta1_decay,
            safeguards=safeguards,
            maximize=maximize,
            **shared,
        )

    @classmethod
    def _complete(cls, group: Group) -> None:
        bounds = (2.0, 1e-2) if group["safeguards"] else (0.01, 1.0)
        for name, default in zip(("final_lr", "gamma"), bounds, strict=True):
            if group[name] is None:
                group[name] = default


class SFW(Optimizer):
    """Stochastic Frank-Wolfe (Pokutta et al. 2020). It needs a `constraint`.

        m ← momentum·m + (1 − momentum)·g,   w = lmo(m),   x ← x + γ·(w − x)

    `lmo(m)` is the point of the set that lies furthest against `m`.

    Args:
        params: The tensors to train, or groups of them.
        lr: The learning rate.
        momentum: The decay rate of `m`.
        rescale: `"gradient"` takes `γ = min(1, lr·‖m‖/‖w − x‖)`. None takes `γ = lr`, which on a
            `SpectralBall` is Scion.
        weight_decay: Adds this multiple of the weights to the gradient.
        maximize: Climb the objective instead of descending it.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].

    Examples:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> optimizer = wf.SFW([x], constraint=wf.L2Ball(radius=5))
        >>> for _ in range(100):
        ...     optimizer.zero_grad()
        ...     (x - 3).square().backward()
        ...     optimizer.step()
        >>> round(x.item())
        3
    """

    rule = frank_wolfe.sfw

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.1,
        momentum: float = 0.9,
        *,
        rescale: Literal["gradient"] | None = "gradient",
        weight_decay: float = 0,
        maximize: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            rescale=rescale,
            weight_decay=weight_decay,
            maximize=maximize,
            **shared,
        )
        if all(group["constraint"] is None for group in self.param_groups):
            raise ValueError("SFW needs a constraint, such as constraint=wf.L2Ball()")
