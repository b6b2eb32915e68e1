"""Observing a run, putting a model's state back, replacing a layer and comparing outputs."""

import pytest
import torch
from torch import nn

from wolfling.model.comparing import difference, outputs_of
from wolfling.model.observing import observe
from wolfling.model.replacing import replace


class Borrower(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.first, self.second, self.idle = (nn.Linear(4, 4) for _ in range(3))
        self.attention, self.read = nn.MultiheadAttention(4, 2), read

    def forward(self, x):
        x = self.first(self.first(x)).relu_()
        x = self.attention(x, x, x)[0]
        return self.second(x) + self.read(self.second.weight)


@pytest.mark.parametrize(
    ("read", "is_lent"),
    [
        (lambda weight: weight.shape[0], False),
        (lambda weight: weight.sum(), True),
        (lambda weight: weight.data[0], True),
        (lambda weight: torch.cat([weight]).sum(), True),
    ],
)
def test_a_run_tells_who_is_called_and_whose_tensors_others_read(read, is_lent):
    model, x = Borrower(read), torch.randn(3, 4)
    usage = observe(model, lambda: model(x), keep_calls_of={model.first})
    assert [usage[layer].count for layer in (model.first, model.second, model.idle)] == [2, 1, 0]
    assert [layer for layer in usage if usage[layer].lent] == [model.second] * is_lent
    assert torch.equal(usage[model.first].calls[1].first, model.first(x))


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("past", torch.zeros(2))
        self.register_buffer("total", torch.zeros(2))
        self.register_buffer("first", None)
        self.calls, self.cache = 0, {"inputs": []}

    def forward(self, x):
        result = x + self.past + self.total + self.calls + len(self.cache["inputs"])
        self.past, self.first, self.calls, self.last = x, x, self.calls + 1, x
        self.total += x
        self.cache["inputs"].append(x)
        return result


def test_taking_a_models_outputs_leaves_no_trace_in_it():
    model, x = Streaming(), torch.ones(2)
    assert torch.equal(*outputs_of(model, x), x)
    assert model.first is None
    assert not hasattr(model, "last")
    assert torch.equal(model(x), x)


def test_a_replacement_reaches_every_reference_and_keeps_hooks():
    layer, x = nn.Linear(3, 3), torch.randn(3)
    layer.register_forward_hook(lambda *given: 2 * given[2])
    plain_list = [layer]
    replace(layer, nn.ReLU())
    assert torch.equal(plain_list[0](x), 2 * x.relu())
    assert layer.in_features == 3


def test_masked_logits_do_not_hide_a_difference():
    logits = torch.tensor([1.0, 2.0, -1e9, -1e9])
    assert difference([logits], [logits + 1e-5], 1e-3) is None
    assert difference([logits], [logits + 0.1], 1e-3)
