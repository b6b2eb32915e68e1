"""`shrink` and `to_sparse` on small random models, in other uses than their example."""

import pytest
import torch
import zoo
from pruned import converted, sparse_names

import wolfling as wf

seeds = pytest.mark.parametrize("seed", range(21))  # Each kind of part comes at least once.


@seeds
def test_shrink(seed, recwarn):
    model, example, uses = zoo.random_model(seed)
    found = wf.channels(model, example)
    assert "when they are fewer" not in str(found)
    if found:
        model = wf.prune(model, 0.5, by=found, data=[example.repeat(2, 2)], min_size=0)
    for weight in model.parameters():  # And channels that only some of their readers ignore.
        if weight.ndim > 1:
            weight.detach()[:, torch.rand(weight.shape[1]) < 0.3] = 0
    small = wf.shrink(model, example)
    sizes = [sum(weight.numel() for weight in each.parameters()) for each in (small, model)]
    assert (sizes[0] < sizes[1]) == bool(found) or "does not reach" in str(recwarn.pop().message)
    zoo.assert_alike(small, model, uses)


@seeds
def test_to_sparse(seed):
    model, example, uses = zoo.random_model(seed)
    fast = converted(model, example, density=0.5)
    assert sparse_names(fast)
    zoo.assert_alike(fast, model, uses)
