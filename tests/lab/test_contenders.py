"""The notation for optimizers and their options."""

import pytest
import torch

import wolfling as wf
from wolfling.lab.errors import InputError
from wolfling.lab.notation import parse_contenders


def test_names_options_and_searches():
    first, second, third = parse_contenders(
        "fwadabound, torch.optim.SGD(lr=[1, 2], momentum=[0, 0.5]),"
        "Adam(betas=(0.5, 0.9), constraint=Box(low=-1, high=2))"
    )
    assert (first.name, first.optimizer, first.candidates()) == ("FWAdaBound", wf.FWAdaBound, [{}])
    assert second.optimizer is torch.optim.SGD
    assert [tuple(c.values()) for c in second.candidates()] == [(1, 0), (1, 0.5), (2, 0), (2, 0.5)]
    assert third.options == {"betas": (0.5, 0.9), "constraint": wf.Box(low=-1, high=2)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Adamm", "Unknown name 'Adamm'. Choose from .*FWAdaBound"),
        ("Adam SGD", "Write them like"),
        ("", "Write them like"),
        ("Adam(0.1)", "Name each option"),
        ("Adam(lr=1/3)", "not a plain value"),
        ("Adam(lr=open('file', 'w'))", "Unknown name 'open'"),
        ("Adam(constraint=Box(raduis=1))", "raduis"),
        ("Adam(lr=[])", "0 settings"),
        (f"Adam(lr={[1] * 40}, eps={[1] * 40})", "1,600 settings"),
        pytest.param("Adam," * 3000, "over the limit", id="long"),
    ],
)
def test_bad_notation_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        [contender.candidates() for contender in parse_contenders(text)]
