"""Make a trained model small: prune, shrink or factorize it, and store it compactly."""

from wolfling.compress.distillation import distill
from wolfling.compress.factorization import factorize
from wolfling.compress.groups import low_rank_groups, sparse_groups
from wolfling.compress.pruned_file import load_pruned, save_pruned
from wolfling.compress.pruning import prune
from wolfling.compress.structured import channels, shrink
from wolfling.compress.summaries import Summary, summary

__all__ = [
    "Summary",
    "channels",
    "distill",
    "factorize",
    "load_pruned",
    "low_rank_groups",
    "prune",
    "save_pruned",
    "shrink",
    "sparse_groups",
    "summary",
]
