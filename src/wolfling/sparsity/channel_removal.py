"""The old home of `cubic_ramp`."""

from wolfling.sparsity.schedule import cubic_ramp

__all__ = ["cubic_ramp"]
