"""The most common rival: gradual pruning (Zhu and Gupta 2017), by magnitude or by LAMP."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.compress.coverage import covered
from wolfling.compress.structured.choosing import covered_channels
from wolfling.model.channels import Channels
from wolfling.sparsity import Score, cubic_ramp, zero_smallest

START, END = 0.1, 0.7
"""The part of the run over which sparsity rises."""

INTERVAL = 20
"""The most steps between two cuts."""


class GradualPruning(torch.optim.AdamW):
    """AdamW that prunes the model further and further, along a cubic, to a final sparsity.

    A weight that is removed never returns. The zeros themselves are the mask, so a checkpoint
    needs nothing beyond Adam's state. Given `channels`, it removes those in place of weights.
    """

    def __init__(
        self,
        model: nn.Module,
        level: float,
        total_steps: int,
        lr: float,
        *,
        channels: Channels | None = None,
        score: Score = "magnitude",
        weight_decay: float = 0.0,
    ) -> None:
        plan = {"score": score, "sparsity": level, "total": total_steps, "done": 0}
        group = {"params": model.parameters(), **plan}
        super().__init__([group], lr=lr, weight_decay=weight_decay, fused=True)
        self._channels = channels
        if channels is None:
            self._named = dict[str, Tensor](covered(model))
        else:
            self._channels, self._named = covered_channels(model, channels)
        self._weights = [weight for weight in self._named.values() if weight.requires_grad]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        plan = self.param_groups[0]
        plan["done"] = done = plan["done"] + 1
        progress = (done / plan["total"] - START) / (END - START)
        masks = [weight.detach().sign().abs_() for weight in self._weights if progress > 0]
        loss = super().step(closure)
        for weight, mask in zip(self._weights, masks, strict=False):
            weight.detach().mul_(mask)
        last = int(END * plan["total"]) + 1
        interval = min(INTERVAL, plan["total"] // 20 + 1)
        if progress > 0 and (done == last or (done < last and done % interval == 0)):
            sparsity = plan["sparsity"] * cubic_ramp(progress)
            if self._channels is None:
                zero_smallest(self._weights, sparsity, plan["score"])
            else:
                self._channels.zero_weakest(self._named, sparsity)
        return loss
