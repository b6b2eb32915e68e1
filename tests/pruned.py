"""Randomly pruned models, for the tests of sparse inference."""

import torch
import zoo

import wolfling as wf
from wolfling.layers import SparseLayer


@torch.no_grad()
def thinned(model, density=0.2):
    """Zero most entries of every matrix and kernel, in place."""
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.mul_((torch.rand(weight.shape) < density) / density**0.5)
    return model.eval()


def converted(model, example, density=0.2):
    """Thin a model, and return its copy in which every possible layer is sparse."""
    return wf.to_sparse(thinned(model, density), example, min_sparsity=0)


def sparse_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, SparseLayer)]


def assert_same_outputs(first, second, example):
    with torch.no_grad():
        outputs = (zoo.run(model, example) for model in (first, second))
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
