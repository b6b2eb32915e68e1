"""Train a task in several ways, compress each model, and see what is left of its score."""

from wolfling.lab.compression.comparison import Compression, compress
from wolfling.lab.compression.summary import report

__all__ = ["Compression", "compress", "report"]
