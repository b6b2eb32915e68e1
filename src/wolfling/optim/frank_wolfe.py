"""The optimizers that were designed around a Frank-Wolfe step."""

from dataclasses import replace
from typing import ClassVar, Literal, Unpack

from torch import nn
from torch.optim.optimizer import ParamsT

from wolfling.model.examples import Example
from wolfling.optim import pretrained
from wolfling.optim.base import Optimizer
from wolfling.optim.model_groups import ModelGroup
from wolfling.optim.muon_groups import muon_groups, transposed_groups
from wolfling.optim.options import Betas, Group, Rate, SharedOptions
from wolfling.rules import frank_wolfe
from wolfling.sets import Box, SpectralBall
from wolfling.sets.registry import from_text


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
        params: A model, the tensors to train, or groups of them.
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
        params: nn.Module | ParamsT,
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


class SpectralFWAdaBound(Optimizer):
    """[`FWAdaBound`][wolfling.FWAdaBound] with a spectral ball for each hidden matrix of a model.

    From scratch, it reaches AdamW's score in about half of the steps, with half of the state.

        u ← β₁·u + (1 − β₁)·g,   γ = min(1, lr·(1 − 1/(gamma·t + 1))/√t)
        x ← x + γ·(−radius·polar(u) − x)

    That is the paper's step where η is very large and the rate lies on AdaBound's lower bound.
    Nothing is then owed, and the scale of the loss does not matter. `γ` rises for `1/gamma` steps
    and then falls, so no scheduler is needed, though one that ends at zero gives a better model.
    A tensor that no ball covers takes Adam's step, at a rate of `adam_multiple·γ`.

    Args:
        params: A model, whose hidden matrices get balls as they get Muon's step in
            [`muon_groups`][wolfling.muon_groups], or those groups. Among other parameters and
            groups, every tensor with two or more dimensions gets a ball, even an embedding, unless
            its group has `constraint=None`.
        lr: The paper's `final_lr`, and the one option to tune. By default it is 0.025, or 0.001 if
            the matrices' singular values show that they have been trained already.
        betas: The decay rates of `u` and of Adam's second moment.
        eps: Added to Adam's denominator. It is small enough to leave the loss's scale free.
        weight_decay: Adds this multiple of the weights to the gradient. The balls already shrink
            their matrices by `γ` on every step.
        gamma: How fast the lower bound rises.
        adam_multiple: Adam's rate, as a multiple of `γ`.
        example: An input of the model, from which `muon_groups` finds its heads.
        maximize: Climb the objective instead of descending it.
        **shared: The [options that every optimizer takes][wolfling.optim.options.SharedOptions].
            The `constraint` is `SpectralBall(scale=30, min_size=0)` unless another is given.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
        >>> optimizer = wf.SpectralFWAdaBound(model)
        >>> model(torch.randn(4, 8)).square().mean().backward()
        >>> optimizer.step()
        >>> [(tensor.name, tensor.fill < 1) for tensor in wf.diagnose(optimizer)]
        [('0.weight', True)]
    """

    rule = frank_wolfe.spectral_fwadabound
    usual_lr: ClassVar[float] = 0.025
    fine_tuning_lr: ClassVar[float] = 0.001

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: Rate | None = None,
        betas: Betas = (0.8, 0.95),
        eps: float = 1e-15,
        weight_decay: float = 0,
        *,
        gamma: float = 0.02,
        adam_multiple: float = 10,
        example: Example | None = None,
        maximize: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        ball = shared.setdefault("constraint", SpectralBall(scale=30, min_size=0))
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            params = _groups_with_balls(params, example, ball)
        elif example is not None:
            raise ValueError("example= needs the model itself, in place of its parameters")
        if lr is None:
            params, tensors = pretrained.peek(params)
            lr = self.fine_tuning_lr if pretrained.look_trained(tensors) else self.usual_lr
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            gamma=gamma,
            adam_multiple=adam_multiple,
            maximize=maximize,
            **shared,
        )

    @classmethod
    def _complete(cls, group: Group) -> None:
        """Turn the options of `muon_groups` into the group's constraint."""
        given, block_rows = group["constraint"], group.pop("block_rows", None)
        if not group.pop("use_muon", True):
            group["constraint"] = None
        elif block_rows:
            ball = from_text(given) if isinstance(given, str) else given
            if isinstance(ball, SpectralBall):
                group["constraint"] = replace(ball, block_rows=block_rows)


def _groups_with_balls(model: nn.Module, example: Example | None, ball: object) -> list[Group]:
    """Return Muon's groups, with the matrices that are stored transposed in balls of their own."""
    groups = muon_groups(model, example)
    if not isinstance(ball, SpectralBall):
        return groups
    transposed = transposed_groups(model)
    split: list[Group] = []
    for group in groups:
        if not group.get("use_muon", True):
            split.append(group)
            continue
        for count in sorted({transposed.get(param, 0) for param in group["params"]}):
            params = [param for param in group["params"] if transposed.get(param, 0) == count]
            own = {"params": params, "constraint": replace(ball, transposed_groups=count)}
            split.append(ModelGroup(model, group | own))
    return split


class SFW(Optimizer):
    """Stochastic Frank-Wolfe (Pokutta et al. 2020). It needs a `constraint`.

        m ← momentum·m + (1 − momentum)·g,   w = lmo(m),   x ← x + γ·(w − x)

    `lmo(m)` is the point of the set that lies furthest against `m`.

    Args:
        params: A model, the tensors to train, or groups of them.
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
        params: nn.Module | ParamsT,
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
