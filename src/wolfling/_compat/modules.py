"""Private parts of `torch.nn.Module`."""

from torch import nn


def is_initialised(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run, as it has not in a module that failed to be built."""
    return "_modules" in vars(module)
