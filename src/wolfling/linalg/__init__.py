"""The matrix functions that rules, sets and factorization share."""

from wolfling.linalg.polar import NewtonSchulz
from wolfling.linalg.quintics import Quintic, optimal_steps
from wolfling.linalg.svd import singular_vectors, squared_singular_values
from wolfling.linalg.weights import orthogonalize

__all__ = [
    "NewtonSchulz",
    "Quintic",
    "optimal_steps",
    "orthogonalize",
    "singular_vectors",
    "squared_singular_values",
]
