"""Parameter groups that remember their model."""

from collections.abc import Mapping
from typing import Any

from torch import nn


class ModelGroup(dict[str, Any]):
    """A parameter group from which an optimizer learns as much as from the model itself.

    The model is an attribute and not a key, so it stays out of checkpoints.
    """

    def __init__(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.model = model
