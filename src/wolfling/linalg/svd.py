"""Singular values and vectors from the smaller Gram matrix, several times faster than an SVD.

Squaring a matrix halves its digits, so pass float64 to get what an SVD gives in float32.
"""

import torch
from torch import Tensor


def squared_singular_values(matrix: Tensor) -> Tensor:
    """Return them in descending order."""
    return torch.linalg.eigvalsh(_gram(matrix)).flip(0).clamp(min=0)


def singular_vectors(matrix: Tensor) -> Tensor:
    """Return those of the shorter side, or the left ones of a square, as columns, largest first."""
    return torch.linalg.eigh(_gram(matrix)).eigenvectors.flip(1)


def _gram(matrix: Tensor) -> Tensor:
    return matrix @ matrix.mT if len(matrix) <= matrix.shape[1] else matrix.mT @ matrix
