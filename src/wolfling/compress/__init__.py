"""Make a trained model small: prune it or factorize it, and store it compactly."""

from wolfling.compress.factorization import factorize
from wolfling.compress.pruning import prune
from wolfling.compress.recipes import low_rank_groups, sparse_groups
from wolfling.compress.storage import load_pruned, save_pruned

__all__ = ["factorize", "load_pruned", "low_rank_groups", "prune", "save_pruned", "sparse_groups"]
