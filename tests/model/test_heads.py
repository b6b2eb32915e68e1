"""Which layers are heads, from a run and from names and widths."""

import pytest
import torch
from muon_models import HeadFirst, TwoHeads
from torch import nn

from wolfling.model.heads import heads


class Unnamed(nn.Module):
    """Only a run can tell its heads, whose results it writes into one tensor."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        hidden, result = torch.zeros_like(x), torch.empty(2, *x.shape)
        hidden[:] = self.d(self.c(x))
        result[0], result[1] = self.a(hidden), self.b(hidden)
        return result


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.sigma = nn.Linear(16, 3), nn.Linear(16, 3)
        self.left, self.right, self.mix = nn.Linear(20, 5), nn.Linear(20, 7), nn.Linear(12, 16)

    def forward(self, x):
        hidden = self.mix(torch.cat([self.left(x), self.right(x)], 1))
        return self.mu(hidden), self.sigma(hidden)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.table = nn.Linear(8, 30), nn.Embedding(30, 8)
        self.heads = nn.ModuleList(nn.ModuleDict({"query": nn.Linear(8, 8)}) for _ in range(2))

    def forward(self, x):
        return self.words(sum(head["query"](self.table(x)) for head in self.heads))


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in "ab")
        self.body = nn.Linear(8, 8)

    def forward(self, x):
        return [head(self.body(x)) for head in self.heads]


def names(model, example=None):
    found = heads(model, example)
    return [name.removesuffix(".weight") for name, p in model.named_parameters() if p in found]


@pytest.mark.parametrize(
    ("build", "example", "expected"),
    [
        (TwoHeads, torch.ones(2, 5), ["policy_head", "value_head"]),
        (HeadFirst, torch.ones(2, 6), ["head"]),
        (Narrow, torch.ones(2, 20), ["mu", "sigma"]),
        (Language, torch.tensor([[1, 2]]), ["words"]),
        (Deep, torch.ones(2, 8), ["heads.0.1", "heads.1.1"]),
    ],
)
def test_a_guess_and_a_run_find_the_heads(build, example, expected):
    model = build()
    assert names(model) == names(model, example) == expected


def test_a_run_overrules_the_guess():
    model = Unnamed()
    assert names(model) == ["d"]
    assert names(model, torch.ones(2, 6)) == ["a", "b"]


def test_a_layer_before_a_tied_head_is_hidden():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    assert names(model) == names(model, torch.tensor([1])) == []
