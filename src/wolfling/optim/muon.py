"""Muon for a whole model."""

from typing import Any, Literal, Unpack

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT, StateDict

from wolfling.model.examples import Example
from wolfling.optim import distributed_checkpoint, lookup, wrappers
from wolfling.optim.base import Optimizer
from wolfling.optim.muon_checkpoints import POSITIONS, Grouping, ModelOrder
from wolfling.optim.muon_groups import muon_groups, transposed_groups
from wolfling.optim.options import Group, Rate, SharedOptions
from wolfling.rules import muon


class Muon(Optimizer):
    """Momentum that is orthogonalized (Jordan et al. 2024), with AdamW for what is no matrix.

    A gradient is dominated by a few directions. Its polar factor, the vertex of the spectral ball
    that it points to, moves along all of them equally. Training from scratch then takes about half
    of AdamW's steps. Fine-tuning is another matter: see the guide to Muon.

        m ← momentum·m + (1−momentum)·g,   u = (1−momentum)·g + momentum·m
        X = u/‖u‖, as a matrix with a row for each output
        ns_steps times:  R = X·Xᵀ,  X ← a·X + (b·R + c·R²)·X
        x ← x − lr·(0.2·√max(rows, columns)·X + weight_decay·x)

    Given the same arguments, it takes `torch.optim.Muon`'s steps, without their rounding to
    bfloat16, and it loads that optimizer's checkpoints. The defaults of `lr`, `weight_decay`,
    `momentum` and `adjust_lr_fn` are not torch's. A matrix's gradient that is not finite is refused
    before anything changes.

    Args:
        params: A model, which [`muon_groups`][wolfling.muon_groups] splits, or else parameters or
            groups. Among those, every tensor with two or more dimensions is orthogonalized, even
            an embedding, unless its group has `use_muon=False`. Vectors always take AdamW's step.
        lr: The rate of both parts. It is the one option to tune.
        weight_decay: Decoupled, as in AdamW.
        momentum: Also AdamW's first beta.
        nesterov: If false, `u = m`.
        ns_coefficients: The `(a, b, c)` of the Newton-Schulz steps.
        eps: The least `‖u‖` that is divided by, and AdamW's `eps`.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: `"match_rms_adamw"` scales X as above, so that the moves are as large as
            AdamW's (Liu et al. 2025). `"original"` and None scale it by `√max(1, rows/columns)`.
        example: An input of the model, on which a run shows which layers are heads.
        beta2: AdamW's second beta.
        block_rows: Cut each matrix into equal blocks of at most this many rows, and orthogonalize
            each. It is far cheaper for a large layer, and saves somewhat fewer steps.
        use_muon: If false, every tensor takes AdamW's step. It is meant for a group.

    Examples:
        >>> model = nn.Sequential(nn.Conv1d(3, 8, 5), nn.ReLU(), nn.Flatten(), nn.Linear(48, 2))
        >>> optimizer = wf.Muon(model, lr=0.02)
        >>> model(torch.randn(4, 3, 10)).square().mean().backward()
        >>> optimizer.step()
        >>> list(optimizer.state[model[0].weight])
        ['momentum_buffer']
    """

    rule = muon.muon

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: Rate = 0.02,
        weight_decay: Rate = 0.05,
        momentum: float = 0.85,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["match_rms_adamw", "original"] | None = "match_rms_adamw",
        *,
        example: Example | None = None,
        beta2: float = 0.99,
        block_rows: int | None = None,
        use_muon: bool = True,
        maximize: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            params = muon_groups(params, example)
        elif example is not None:
            raise ValueError("example= shows a model's heads, so give Muon the model itself")
        # Bare parameters go by their shapes alone, as in torch, even if they come from a model.
        model = lookup.given_model(params) if isinstance(params, list | tuple) else None
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            beta2=beta2,
            block_rows=block_rows,
            use_muon=use_muon,
            maximize=maximize,
            **shared,
        )
        self._order = None if model is None else ModelOrder.of(model)
        self._set_transposed({} if model is None else transposed_groups(model))

    def state_dict(self) -> StateDict:
        saved = super().state_dict()
        if self._order and not distributed_checkpoint.is_caller():  # That tool goes by names.
            self._order.record(saved["param_groups"], self.param_groups)
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint as every optimizer does. Its own grouping of the model wins."""
        groups, shapes = self.param_groups, self._groups.shapes
        grouping = None
        if self._order and not distributed_checkpoint.is_caller():
            grouping = self._order.regrouped(state_dict, groups)
        try:
            if grouping:
                self._regroup(grouping, state_dict["param_groups"])
            super().load_state_dict(state_dict)
        except BaseException:
            if grouping:
                self.param_groups, self._groups.shapes = groups, shapes
                self._groups.forget()
            raise
        for group in self.param_groups:
            group.pop(POSITIONS, None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_order": self._order, "_transposed": self._transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._order = getattr(self, "_order", None)
        self._set_transposed(getattr(self, "_transposed", {}))

    def _set_transposed(self, transposed: dict[Tensor, int]) -> None:
        self._transposed = transposed
        for param, groups in transposed.items():
            self._groups.tensor_constants[param] = (("transposed_groups", groups),)

    def _regroup(self, grouping: Grouping, saved_groups: list[Group]) -> None:
        """Make new groups, which the checkpoint's options are then laid over."""
        is_sparse = any(group["sparsity"] for group in self.param_groups)
        is_saved_sparse = any(group.get("sparsity") for group in saved_groups)
        if is_sparse and not is_saved_sparse and not self.defaults["sparsity"]:
            raise ValueError(
                "the checkpoint groups the model in another way, in which these groups' Sparsity "
                "has no place: give sparsity= to the optimizer itself"
            )
        # Sparsity's records count positions in a group, so they are made afresh.
        options = {k: v for k, v in self.param_groups[0].items() if not k.startswith("sparsity")}
        options["sparsity"] = None if is_saved_sparse else self.defaults["sparsity"]
        self.param_groups = [options | {"params": list(params)} for params in grouping]
        self._groups.shapes = [list(map(wrappers.shape_of, params)) for params in grouping]
        self._groups.forget()

    def _is_counterpart(self, saved: Group) -> bool:
        return "ns_coefficients" in saved
