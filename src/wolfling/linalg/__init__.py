"""The matrix functions that rules, sets and factorization share."""

from wolfling.linalg.polar import NewtonSchulz, polar_factor
from wolfling.linalg.quintics import Quintic, optimal_steps
from wolfling.linalg.svd import singular_vectors, squared_singular_values

__all__ = [
    "NewtonSchulz",
    "Quintic",
    "optimal_steps",
    "polar_factor",
    "singular_vectors",
    "squared_singular_values",
]
