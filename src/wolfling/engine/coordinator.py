"""The part of a step that a method cannot take one tensor at a time."""

from typing import ClassVar

import numpy as np

from wolfling.engine.bucket import Mask
from wolfling.engine.entry import StepTensors
from wolfling.engine.plan import Plan


class Coordinator:
    """Decides something for many tensors together, such as which of their weights are kept.

    One bad gradient would spoil that decision for all, so a step with a coordinator checks each.

    Attributes:
        name: What error messages call it.
    """

    name: ClassVar[str]

    def members(self, plan: Plan) -> Mask:
        """Mark the tensors on which it runs their method's `later_phases`."""
        return np.zeros(len(plan.params), np.bool_)

    def finds_other_weights(self, plan: Plan, tensors: StepTensors) -> bool:
        """Tell whether state that has just been loaded belongs to other weights than these."""
        return False

    def before_update(self, plan: Plan, tensors: StepTensors, is_reloaded: bool) -> None:
        """Look at the weights and state as the last step left them, or as they were reloaded."""

    def after_update(self, plan: Plan, tensors: StepTensors, members: Mask, moves: Mask) -> None:
        """Finish the step. `moves` marks the tensors whose rate is not 0."""
