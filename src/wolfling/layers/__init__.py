"""Layers that hold only their nonzeros, and the conversion of a model to them and back."""

from wolfling.layers.base import SparseLayer
from wolfling.layers.convert import to_sparse
from wolfling.layers.sparse_copy import to_dense

__all__ = ["SparseLayer", "to_dense", "to_sparse"]
