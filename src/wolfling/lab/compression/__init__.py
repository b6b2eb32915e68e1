"""Train a task in several ways, cut each model down, and see what is left of its score."""

from wolfling.lab.compression.methods import Goal, Method
from wolfling.lab.compression.study import Study, compress
from wolfling.lab.compression.summary import report

__all__ = ["Goal", "Method", "Study", "compress", "report"]
