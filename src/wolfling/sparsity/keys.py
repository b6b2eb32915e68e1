"""What a parameter group holds beside the text of its `Sparsity`. Checkpoints store these keys."""

from typing import Any, TypeAlias

from wolfling.sparsity.config import COUNT

Group: TypeAlias = dict[str, Any]

STEP = "sparsity_step"
"""The steps that the ramp has taken."""
EXCLUDED = "sparsity_excluded"
"""The indices of the tensors that stay dense, whatever their size."""
INPUT_AXES = "sparsity_input_axes"
"""By block: for each tensor, the axis along which its blocks run."""
REMOVED = "sparsity_removed"
"""By channel: the channels that have gone, as JSON with a list for each group of channels."""


def steps_taken(group: Group) -> Any:
    return COUNT.check(STEP, group.get(STEP, 0))
