"""Turns torch's operations into a graph's steps. Importing a module here registers its rules."""

from wolfling.export.lowering import (
    attention,
    convolutions,
    elementwise,
    indexing,
    recurrences,
    reductions,
    shapes,
)

__all__ = [
    "attention",
    "convolutions",
    "elementwise",
    "indexing",
    "recurrences",
    "reductions",
    "shapes",
]
