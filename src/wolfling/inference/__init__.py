"""Sparse layers for inference on the CPU, and the conversion of a model to them."""

from wolfling.inference.convert import to_sparse

__all__ = ["to_sparse"]
