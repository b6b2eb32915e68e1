"""The matrix functions that rules, sets and factorization share."""

from wolfling.linalg.newton_schulz import NewtonSchulz
from wolfling.linalg.polar import orthogonalize, swap_inputs_and_outputs
from wolfling.linalg.quintics import Quintic, optimal_steps
from wolfling.linalg.svd import singular_vectors, squared_singular_values

__all__ = [
    "NewtonSchulz",
    "Quintic",
    "optimal_steps",
    "orthogonalize",
    "singular_vectors",
    "squared_singular_values",
    "swap_inputs_and_outputs",
]
