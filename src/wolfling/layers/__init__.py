"""Sparse layers for inference on the CPU, and the conversion of a model to them."""

from wolfling.layers.convert import to_sparse

__all__ = ["to_sparse"]
