"""Keeps the tensors that autograd saves for the backward pass in a few bits each.

handle     finds the new nodes of autograd's graph, each time one of the model's layers returns
needs      says what each kind of node needs of each tensor that it saves
saved      holds such a tensor as it is until nothing else does, and then has it encoded
encodings  the smallest form that meets each need
formats    the arithmetic of the codes, which `fused` and `in_torch` both run
"""

from wolfling.activations.handle import compress_activations

__all__ = ["compress_activations"]
