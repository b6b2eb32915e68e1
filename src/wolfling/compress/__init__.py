"""Make a trained model small: prune it or factorize it, and store it compactly."""

from wolfling.compress.factorization import factorize
from wolfling.compress.groups import low_rank_groups, sparse_groups
from wolfling.compress.pruned_file import load_pruned, save_pruned
from wolfling.compress.pruning import prune

__all__ = ["factorize", "load_pruned", "low_rank_groups", "prune", "save_pruned", "sparse_groups"]
