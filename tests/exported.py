"""Helpers for the tests of `export`, which compare with torch apart from its own check."""

import copy

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree


class Formulas(nn.Module):
    """Gives a dict with the result of each named function or layer, on the same inputs."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.layers = nn.ModuleList(f for f in functions.values() if isinstance(f, nn.Module))

    def forward(self, *inputs):
        return {name: function(*inputs) for name, function in self.functions.items()}


def thinned(model, sparsity=0.9):
    """Zero a random share of each matrix in place, and keep its outputs as large as they were."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight *= (torch.rand_like(weight) > sparsity) / (1 - sparsity) ** 0.5
    return model


def assert_like_torch(exported, model, example, tolerance=1e-4):
    """Compare the outputs on a tensor, a tuple or a dict. The model's state stays as it is."""
    args, kwargs = ((), example) if isinstance(example, dict) else (example, {})
    args = args if isinstance(args, tuple) else (args,)
    with torch.no_grad():
        expected = copy.deepcopy(model).eval()(*args, **kwargs)
    arrays, named = _pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, (args, kwargs))
    found = _pytree.tree_map_only(np.ndarray, torch.from_numpy, exported(*arrays, **named))
    expected = dict(expected) if isinstance(expected, dict) else expected
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
