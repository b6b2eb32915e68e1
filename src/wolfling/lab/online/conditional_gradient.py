"""Online conditional gradient, the projection-free baseline."""

from collections.abc import Iterable

import torch

from wolfling.sets import ConvexSet


class OnlineConditionalGradient(torch.optim.Optimizer):
    """Hazan's online Frank-Wolfe: one step a round on `lr·⟨Σg, x⟩ + ‖x − x₁‖²`.

    Its regret is O(T^¾) with `lr = D/(2·G·T^¾)`, where `D` is the set's diameter and `G`
    bounds the gradients' norm.
    """

    def __init__(self, params: Iterable[torch.Tensor], lr: float, *, constraint: ConvexSet) -> None:
        super().__init__(params, {"lr": lr})
        self.constraint = constraint

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Move toward the oracle's point by `min(1, 2/√t)`."""
        for group in self.param_groups:
            for x in group["params"]:
                state = self.state[x] = self.state[x] or {"step": 0, "target": x.clone()}
                state["step"] += 1
                state["target"] -= group["lr"] / 2 * x.grad
                vertex = self.constraint.lmo(x - state["target"])
                x.lerp_(vertex, min(1, 2 / state["step"] ** 0.5))
