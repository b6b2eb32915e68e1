"""Goes once tests/pruned.py imports from the package."""

from wolfling.layers.base import SparseLayer

__all__ = ["SparseLayer"]
