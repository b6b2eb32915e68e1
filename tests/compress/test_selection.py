"""What `exclude=` picks out."""

import pytest
import torch
from torch import nn
from zoo import build

from wolfling.model.selection import excluded

BODY = {"body.0.weight", "body.0.bias", "body.2.weight", "body.2.bias"}


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        ("body", BODY),
        (["body.0.weight", "boxes"], {"body.0.weight", "boxes.weight", "boxes.bias"}),
        ("body.*.weight", {"body.0.weight", "body.2.weight"}),
        ("*.2", {"body.2.weight", "body.2.bias"}),
        (nn.Sequential, BODY),
        (iter([nn.ReLU]), set()),
    ],
)
def test_names_patterns_and_classes(exclude, expected):
    model, _ = build("two_heads")
    found = excluded(exclude, model=model)
    assert {name for name, weight in model.named_parameters() if weight in found} == expected


def test_a_tied_weight_answers_to_each_of_its_names():
    model, _ = build("tied")
    assert excluded("8.weight", model=model) == {model[0].weight}


def test_parameters_alone_serve_for_all_but_classes():
    model, _ = build("two_heads")
    named = dict(model.named_parameters())
    expected = {*model.body.parameters(), model.boxes.weight, *model.classes.parameters()}
    assert excluded([model.body, model.boxes.weight, "classes"], named) == expected
    with pytest.raises(ValueError, match=r"isinstance\(m, Linear\)"):
        excluded(nn.Linear, named)


@pytest.mark.parametrize(
    ("exclude", "error", "message"),
    [
        (["body", "boxs"], ValueError, "'boxs', which matches no .* Did you mean 'boxes'"),
        ("bod", ValueError, "matches no parameter"),
        (nn.Conv2d, ValueError, "no such layer"),
        (nn.Linear(2, 2), ValueError, "another Linear"),
        (torch.ones(2), ValueError, "another Tensor"),
        (3, TypeError, "not 3"),
    ],
)
def test_an_entry_that_matches_nothing_is_an_error(exclude, error, message):
    with pytest.raises(error, match=message):
        excluded(exclude, model=build("two_heads")[0])
