"""The old name of `phases`."""

from wolfling.methods.phases import advance_average, advance_state, measure_gradient, update

__all__ = ["advance_average", "advance_state", "measure_gradient", "update"]
